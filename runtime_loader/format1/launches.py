"""Runs steps on kernels of format 1, through the structs that those were built with."""

import struct
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime_loader.artifact.manifest import EntryPoint
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.cuda.faults import FaultRecord
from runtime_loader.cuda.launcher import CudaLauncher
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.request import PENDING, Request, Words, needs_counts, sampling_fields
from runtime_loader.functions.launches import Pointer
from runtime_loader.scheduling.backend import Choice, Outcome, Slots, Span
from runtime_loader.weights.layout import round_up

_KNOWN = -2
"""The result of a row whose next token the host gave."""
_NOT_FINITE_FAULT = 3
_IN_PROMPT = 1 << 31

_INTEGERS = (
    *("token", "tokens", "token_count", "start", "pages", "end_tokens", "end_token_count", "counts"),
    *("top_k", "seed_low", "seed_high", "logprobs"),
)
_FLOATS = ("inverse_temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SEQUENCE = np.dtype([*((name, "<u4") for name in _INTEGERS), *((name, "<f4") for name in _FLOATS)])


def _request(spans: Sequence[Span], steps: int, vocab_size: int) -> Request:
    words = Words(len(spans) * _SEQUENCE.itemsize // 4)
    sequences = []
    for span in spans:
        (pages,) = span.tables or [()]
        assert not isinstance(pages, Slots) and not span.drafts and span.outputs <= 1
        fields = sampling_fields(span, words, vocab_size) | {
            "token": span.token_ids[span.start],
            "tokens": words.add(span.token_ids[span.start : span.stop + steps]),
            "token_count": len(span.token_ids) - span.start,
            "start": span.start,
            "pages": words.add(pages),
            "counts": words.add_aligned(_counts(span, vocab_size)) if needs_counts(span) else 0,
        }
        sequences.append(tuple(fields[name] for name in (*_INTEGERS, *_FLOATS)))
    fields = {"rows": sum(span.rows for span in spans), "outputs": sum(span.outputs for span in spans)}
    result_rows = [range(n, n + span.outputs) for n, span in enumerate(spans)]
    return Request(words.after(np.array(sequences, _SEQUENCE)), fields, result_rows)


def _counts(span: Span, vocab_size: int) -> NDArray[np.uint32]:
    prompt, output = np.split(np.asarray(span.token_ids), [len(span.token_ids) - span.generated])
    counts = np.bincount(output, minlength=round_up(vocab_size, 4)).astype(np.uint32)
    counts[prompt] |= _IN_PROMPT
    return counts


def _argument(
    rank: Rank, entry: EntryPoint, fields: Mapping[str, int], peers: Sequence[Rank], arrays: Sequence[Pointer] = ()
) -> bytes:
    """Every field takes eight bytes."""
    ((cache, pages),) = rank.pools or [(0, 0)]
    values = {"logits": 0, "result_words": 0} | dict(fields) | rank.bound
    words = [*rank.peer(entry), cache, *(values[name] for name in ("request", "results", "logits", "trace")), pages]
    words += [values[name] for name in ("rows", "steps", "result_words", "patience_us")]
    if arrays:
        words += [values["first_position"], *(word for array in arrays for word in vars(array).values())]
    if len(peers) > 1:
        words += [rank.number, *(word for peer in peers for word in peer.peer(entry))]
    return struct.pack(f"<{len(words)}Q", *words)


class Format1Backend(CudaBackend):
    needs_finite_state = True
    _reads_gpu_arrays = False
    _argument = staticmethod(_argument)

    def expect(self, spans: Sequence[Span]) -> None:
        """Its counts for penalties are made on the host, from the last token too."""

    def _launch(
        self, spans: Sequence[Span], steps: int, logits: bool, interrupted: Callable[[], bool]
    ) -> Generator[list[Outcome], None, None]:
        """A step with longer spans takes a launch for each of them, and one for all the output rows."""
        if all(span.rows == span.outputs == 1 for span in spans):
            yield from super()._launch(spans, steps, logits, interrupted)
            return
        for span in spans:
            self._prefill(replace(span, rows=span.rows - span.outputs, outputs=0))
        last_rows = [replace(span, start=span.stop - 1, rows=1) for span in spans if span.outputs]
        (outcomes,) = super()._launch(last_rows, 1, logits, interrupted) if last_rows else [[]]
        ends = (outcomes.pop(0) if span.outputs else Outcome(1) for span in spans)
        yield [end._replace(fed=span.rows - 1 + end.fed) for span, end in zip(spans, ends, strict=True)]

    def _prefill(self, span: Span) -> None:
        if span.rows and self._kernel.rows("prefill"):
            list(super()._launch([span], 1, False, lambda: False))
        elif span.rows:
            list(self.run([replace(span, rows=1, outputs=1)], span.rows))

    def _entry_point(self, spans: Sequence[Span]) -> EntryPoint:
        return self._kernel.entry_point("prefill" if not spans[0].outputs else "batch" if spans[1:] else "single")

    def _encode(self, spans: Sequence[Span], steps: int, entry: EntryPoint) -> Request:
        return _request(spans, steps, self._vocab_size)

    def _result(self, words: list[int], span: Span, position: int) -> Choice | None:
        if words[0] == _KNOWN:
            return Choice(span.token_ids[position + 1])
        return None if words[0] == PENDING else super()._result(words, span, position)

    def _is_whole_anyway(self, step: int) -> bool:
        """A row whose logits are not finite gets no result. It leaves a record, and the launch ends after its step."""
        return {(record.fault, record.step) for record in self._leader.faults()} == {(_NOT_FINITE_FAULT, step)}

    def _faults(self) -> list[FaultRecord]:
        return [record for record in super()._faults() if record.fault != _NOT_FINITE_FAULT]


class Format1Launcher(CudaLauncher):
    needs_finite_state = True
    _argument = staticmethod(_argument)

    def _encode(self, spans: Sequence[Span]) -> Request:
        return _request(spans, 1, 0)
