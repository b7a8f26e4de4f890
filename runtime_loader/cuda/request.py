"""The words through which a launch gets its table of spans, and those in which it gives its results."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_loader.cuda.structs import BIAS, NO_SLOT, SLOTS, sequence_struct
from runtime_loader.scheduling.backend import Choice, Floats, Slots, Span, Table
from runtime_loader.weights.layout import round_up

PENDING = -1
"""A result's first word until the kernel writes it."""
_NOT_FINITE = -2
_ACCEPTS = 1 << 30
"""In a round, beside the token of a row that accepts the draft after it."""


@dataclass(frozen=True)
class Request:
    words: NDArray[np.uint32]
    fields: dict[str, int]
    """Those of `Launch` that follow from it."""
    result_rows: list[range]
    """For each span: where its output rows have their results in the first step. Later rounds keep those, and in later
    steps span n has row n."""
    last_tokens: Sequence[tuple[int, int]] = ()
    """Each word that holds the last known token of a span, and that span's number."""
    count_words: int = 0
    """The size of the tables of counts. They follow the words, and are filled on the GPU."""
    mask_words: int = 0
    """The room for masks, which follows those."""
    residual_words: int = 0
    """The room for the residual between hosts, which comes last."""
    residual: Floats | None = None
    """What is to be in that room at the start."""

    @property
    def words_after(self) -> int:
        return self.count_words + round_up(self.mask_words, 4) + self.residual_words

    def with_residual(self, spans: Sequence[Span], size: int) -> "Request":
        given = [span.residual for span in spans if span.residual is not None]
        return replace(
            self,
            fields=self.fields | {"residual": len(self.words) + self.words_after},
            residual_words=self.fields["rows"] * size,
            residual=np.concatenate(given) if given else None,
        )

    def renew_last_tokens(self, spans: Sequence[Span]) -> None:
        self.words[[at for at, _ in self.last_tokens]] = [spans[n].token_ids[-1] for _, n in self.last_tokens]


class Words:
    """The lists of a request, which come after a head of a known size."""

    def __init__(self, head_words: int) -> None:
        self._words = array("I", bytes(4 * head_words))

    def add(self, words: Iterable[int]) -> int:
        """Returns the offset."""
        offset = len(self._words)
        self._words.extend(words)
        return offset

    def add_aligned(self, words: NDArray[np.uint32]) -> int:
        """For loads of four words."""
        self._words.extend([0] * (-len(self._words) % 4))
        offset = len(self._words)
        self._words.frombytes(words.tobytes())
        return offset

    def after(self, head: np.ndarray) -> NDArray[np.uint32]:
        joined = np.frombuffer(self._words, np.uint32)
        joined[: head.nbytes // 4] = head.view(np.uint32)
        return joined


def encode_request(spans: Sequence[Span], steps: int, vocab_size: int, picks_outputs: bool) -> Request:
    """Unless the entry point `picks_outputs`, all rows get results."""
    struct = sequence_struct(len(spans[0].tables))
    struct_words, first_token_word = struct.dtype.itemsize // 4, struct.offset("first_token") // 4
    words, sequences, result_rows = Words(len(spans) * struct_words), [], []
    row_spans, output_rows, last_tokens, penalized = bytearray(), list[int](), [], []
    for number, given in enumerate(spans):
        known, kept, span = given.known, range(given.start, given.stop + steps), given
        room = [0] * (given.reach(steps) + 1 - known) if given.round_drafts else []
        if given.round_drafts:
            kept, span = range(known), given.verifying(room[: given.round_drafts])
        if needs_counts(span):
            penalized.append(number)
            words.add([known - span.generated])
            kept = range(known)
        position_0 = words.add([*span.token_ids[kept.start : kept.stop], *(room or span.drafts)]) - kept.start
        if known <= kept.stop:
            last_tokens.append((position_0 + known - 1, number))
        if known == span.start + 1:
            last_tokens.append((number * struct_words + first_token_word, number))
        fields = sampling_fields(span, words, vocab_size)
        words.add(_bias_words(span) if needs_counts(span) else ())
        fields |= {
            "start": span.start,
            "first_row": len(row_spans),
            "rows": span.rows,
            "drafts": len(span.drafts),
            "first_token": span.token_ids[span.start],
            "known": known,
            "tokens": position_0 + span.start,
            "counts": 0,
            "tables": [words.add(_table_words(table)) for table in span.tables] or [0],
        }
        sequences.append(struct.record(fields))
        row_spans += bytes([number]) * span.rows
        output_rows += range(len(row_spans) - span.outputs, len(row_spans))
        stop = len(output_rows if picks_outputs else row_spans)
        result_rows.append(range(stop - span.outputs, stop))
    launch = {
        "spans": len(spans),
        "drafts": spans[0].round_drafts,
        "rows": len(row_spans),
        "outputs": len(output_rows if picks_outputs else row_spans),
        "row_spans": words.add_aligned(np.frombuffer(row_spans.ljust(round_up(len(row_spans), 4)), np.uint32)),
        "output_rows": words.add(output_rows),
    }
    head, table_words = np.array(sequences, struct.dtype), round_up(vocab_size, 4)
    end, count_words = words.add_aligned(np.empty(0, np.uint32)), len(penalized) * table_words
    head["counts"][penalized] = end + table_words * np.arange(len(penalized))
    masks = [x.guide.grammar.mask_words for x in spans if x.guide for _ in range(1 + len(x.drafts) + x.round_drafts)]
    mask_words = launch["outputs"] + sum(masks) if masks and launch["outputs"] else 0
    if mask_words:
        launch |= {"masks": end + count_words, "last_mask": end + count_words + mask_words - masks[-1]}
    return Request(words.after(head), launch, result_rows, last_tokens, count_words, mask_words)


def needs_counts(span: Span) -> bool:
    is_adjusted = span.sampling.has_penalties or span.sampling.logit_bias or span.generated < span.min_tokens
    return bool(is_adjusted) and span.outputs > 0


def _bias_words(span: Span) -> list[int]:
    values, first_end = span.sampling.logit_bias, span.known - span.generated + span.min_tokens
    early = dict.fromkeys(span.end_tokens if span.generated < span.min_tokens else (), min(first_end, 2**32 - 1))
    biases = [
        BIAS.record({"token": token, "value": values.get(token, 0), "first_position": early.get(token, 0)})
        for token in {*values, *early}
    ]
    return [len(biases), *np.array(biases, BIAS.dtype).view(np.uint32).tolist()]


def sampling_fields(span: Span, words: Words, vocab_size: int) -> dict[str, Any]:
    """The end tokens are the last words that it adds."""
    sampling = span.sampling
    seed_high, seed_low = divmod((sampling.seed or 0) % 2**64, 2**32)
    return vars(sampling) | {
        "end_tokens": words.add(span.end_tokens),
        "end_token_count": len(span.end_tokens),
        "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
        "seed_low": seed_low,
        "seed_high": seed_high,
        "logprobs": 0 if sampling.logprobs is None else 1 + sampling.logprobs,
        "inverse_temperature": 0 if sampling.is_greedy else 1 / sampling.temperature,
    }


def _table_words(table: Table) -> Sequence[int]:
    if not isinstance(table, Slots):
        return table
    snapshot = NO_SLOT if table.snapshot is None else table.snapshot
    return [*SLOTS.record({"initial": table.initial, "snapshot": snapshot, "ring_size": len(table.ring)}), *table.ring]


def result_words(spans: Sequence[Span]) -> int:
    """A token, its log-probability, and the likeliest tokens with theirs. Rounds with masks add the row's draft."""
    words = max((2 + 2 * span.sampling.logprobs for span in spans if span.sampling.logprobs is not None), default=1)
    return words + bool(spans[0].round_drafts and any(span.guide for span in spans))


def count_accepted(rows: Sequence[list[int]]) -> int:
    """The drafts that a span's results in one round accept."""
    return next(n for n, words in enumerate(rows) if words[0] < _ACCEPTS)


def decode_result(words: list[int], span: Span, vocab_size: int) -> Choice | None:
    """None stands for logits that are not finite."""
    if words[0] == _NOT_FINITE:
        return None
    token = words[0] & ~_ACCEPTS
    if span.sampling.logprobs is None:
        return Choice(token)
    end = 2 + 2 * min(span.sampling.logprobs, vocab_size)
    logprob, *others = np.array(words[1:end:2], np.int32).view(np.float32).tolist()
    likeliest = zip(words[2:end:2], others, strict=True)
    return Choice(token, logprob, tuple(pair for pair in likeliest if pair[1] > -np.inf))
