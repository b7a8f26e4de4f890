"""Runs an artifact's kernels: one launch for many steps, with tokens coming back through mapped memory.

Every rank gets the same launch. Rank 0 chooses the tokens, and the host talks only to it while they run.
"""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import permutations
from operator import is_

import numpy as np
from numpy.typing import NDArray

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, EntryKind, EntryPoint
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.device import Device
from runtime_loader.cuda.faults import FaultRecord, explain
from runtime_loader.cuda.masks import MaskFeed
from runtime_loader.cuda.packing import pack_weights
from runtime_loader.cuda.rank import Rank, launch_argument
from runtime_loader.cuda.request import PENDING, Request, count_accepted, decode_result, encode_request, result_words
from runtime_loader.cuda.staging import STAGING_BYTES
from runtime_loader.cuda.time_limit import LaunchPacer, patience_us
from runtime_loader.cuda.weight_update import write_update
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling.backend import Choice, Floats, Outcome, Span, StepLost, count_decoding
from runtime_loader.support.progress import format_bytes
from runtime_loader.weights.new_tensors import Update

_POLL_SECONDS = 20e-6
_SPARE_BYTES = 512 << 20
"""Left free beside the states, for requests and logits."""


class CudaBackend:
    needs_finite_state = False
    _reads_gpu_arrays = True
    _argument = staticmethod(launch_argument)

    def __init__(self, artifact: Artifact, devices: Sequence[Device], first_rank: int = 0, sharers: int = 1) -> None:
        """It owns the devices, one for each rank of this process. `sharers` such processes use each GPU."""
        self._kernel, model = artifact.manifest.kernel, artifact.manifest.model
        self._vocab_size = model.vocab_size if model else 0
        self.max_spans = max(entry.spans for entry in self._kernel.entry_points)
        self.ranks = [Rank(number, device, self._kernel) for number, device in enumerate(devices, first_rank)]
        self._peers = self.ranks
        self._leader, self._results = self.ranks[0], np.empty(0, np.int32)
        self._mask_staging, self._mask_staging_address = np.empty(0, np.int32), 0
        self._expected: tuple[Sequence[Span], Request] | None = None
        self.gpus = list({device.index: device for device in devices}.values())
        """One device of each GPU in use."""
        self._ranks_on = Counter(device.index for device in devices for _ in range(sharers))
        self.name = self._describe_gpus()
        self.patience_us, self.pacer = patience_us(devices), LaunchPacer(self._kernel, devices)
        try:
            self._check_memory()
            for device, other in permutations(self.gpus, 2):
                device.reach(other.index)
            self.load_module(artifact.read(CUBIN_FILE), self._kernel.all_entry_points)
        except BaseException:
            self.close()
            raise

    def load_module(self, cubin: bytes, entries: Sequence[EntryPoint]) -> None:
        for rank in self.ranks:
            rank.device.load_module(cubin)
            for entry in entries if self._kernel.requires.gpus > 1 else ():
                rank.device.load_kernel(entry.name, entry.shared_bytes)

    def load_weights(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        for rank in self.ranks:
            rank.allocate()
        pack_weights(self.ranks, self._kernel, checkpoint)

    def update_weights(self, update: Update) -> None:
        write_update(self.ranks, self._kernel, update, reads_gpu_arrays=self._reads_gpu_arrays)

    def max_rows(self, position: int) -> int:
        most = self._kernel.rows("prefill")
        return max(self.max_spans + (most > self.max_spans), self.pacer.units("prefill", [position], most))

    def state_capacity(self) -> int:
        spare = min(max(0, gpu.free_bytes() - _SPARE_BYTES) // self._ranks_on[gpu.index] for gpu in self.gpus)
        return sum(self._leader.pool_bytes) + spare

    def resize_states(self, units: Sequence[int]) -> None:
        for rank in self.ranks:
            rank.drop_pools()
        try:
            for rank in self.ranks:
                rank.make_pools(units)
        except MpkcError:
            for rank in self.ranks:
                rank.drop_pools()
            raise

    def run(
        self,
        spans: Sequence[Span],
        steps: int = 1,
        *,
        logits: bool = False,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Generator[list[Outcome], None, None]:
        """It is one launch, unless the first step prefills or the driver limits a launch's time."""
        while True:
            done: list[list[Outcome]] = []
            with closing(self._launch(spans, steps, logits, interrupted)) as launch:
                for outcomes in launch:
                    done.append(outcomes)
                    yield outcomes
            steps -= len(done)
            if not steps or spans[0].round_drafts or any(map(Span.is_ended_by, spans, done[-1])) or interrupted():
                return
            spans = [span.after(own) for span, own in zip(spans, zip(*done, strict=True), strict=True)]

    def relay(self, spans: Sequence[Span]) -> Floats:
        request = self._encode(spans, 1, entry := self._entry_point(spans))
        fields = request.fields | {"steps": 1, "decoding": count_decoding(spans) if entry.spans > 1 else 0}
        with self._launched(entry, request, [span.start for span in spans], fields, None):
            residual = np.empty(request.residual_words, np.float32)
        self._leader.device.download(residual, self._leader.bound["request"] + 4 * fields["residual"])
        return residual.reshape(fields["rows"], -1)

    def expect(self, spans: Sequence[Span]) -> None:
        self._expected = spans, self._encode(spans, 1, self._entry_point(spans))

    def last_routes(self) -> NDArray[np.int64]:
        (entry, rows), chosen = self._last_launch, []
        for routes in entry.routes:
            words = np.empty(
                (routes.iterations, routes.iteration_stride // routes.row_stride, routes.row_stride), np.float32
            )
            self._leader.device.download(words, self._leader.own_buffers[entry.name]["arena"] + 4 * routes.offset)
            layers = routes.layers or range(routes.iterations)
            chosen += [((routes.segment, n), np.rint(words[n, :rows, : routes.choices])) for n in layers]
        return np.array([experts for _, experts in sorted(chosen, key=lambda pair: pair[0])], np.int64)

    def close(self) -> None:
        self._on_every_device(lambda device: device.close())

    def _describe_gpus(self) -> str:
        counts = Counter(gpu.name for gpu in self.gpus)
        names = " and ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
        return names if len(self.gpus) == len(self.ranks) else f"{names} as {len(self.ranks)} ranks"

    def _check_memory(self) -> None:
        for gpu in self.gpus:
            needed, free = (self._kernel.device_bytes + STAGING_BYTES) * self._ranks_on[gpu.index], gpu.free_bytes()
            if needed > free:
                raise MpkcError(
                    f"The artifact needs {format_bytes(needed)} of GPU memory before its KV cache, and GPU {gpu.index} "
                    f"({gpu.name}) has {format_bytes(free)} free. Stop other programs on it, or build for more --gpus."
                )

    def _on_every_device(self, action: Callable[[Device], None]) -> None:
        """Goes on past an error, and raises it at the end."""
        with ExitStack() as stack:
            for rank in self.ranks:
                stack.callback(action, rank.device)

    def _launch(
        self, spans: Sequence[Span], steps: int, logits: bool, interrupted: Callable[[], bool]
    ) -> Generator[list[Outcome], None, None]:
        """Runs at least one of the steps."""
        entry, positions, words = self._entry_point(spans), [span.start for span in spans], result_words(spans)
        is_prefill = entry.kind == "prefill" and any(span.rows > 1 or not span.outputs for span in spans)
        kind: EntryKind = "prefill" if is_prefill else "single" if entry.kind == "single" else "batch"
        steps = 1 if is_prefill else self.pacer.units(kind, positions, steps)
        request = self._request_for(spans, steps, entry)
        outputs = request.fields["outputs"]
        results = self._pending_results(steps, outputs, words)
        copies = self._room_for_logits(spans, steps, outputs) if logits else {}
        feed = MaskFeed(self._leader, request, spans, self._staging_for(request)) if request.mask_words else None
        held: list[list[Outcome]] = []
        with ExitStack() as stack:
            fields = request.fields | {"steps": steps, "result_words": words}
            fields["decoding"] = count_decoding(spans) if entry.spans > 1 else 0
            for name, copy in copies.items():
                fields[name] = self._leader.device.allocate(copy.nbytes)
                stack.callback(self._leader.device.free, fields[name])
            units = range(request.fields["rows"]) if is_prefill else held
            with self.pacer.timed(kind, positions, units), self._launched(entry, request, positions, fields, feed):
                for outcomes in self._outcomes(spans, request, results, copies, interrupted, feed):
                    held.append(outcomes)
                    # Logits come once the kernel has ended, and only its end shows that a step without outputs has.
                    if outputs and not logits:
                        yield outcomes
            for name, copy in copies.items():
                self._leader.device.download(copy, fields[name])
        yield from () if outputs and not logits else held

    def _room_for_logits(self, spans: Sequence[Span], steps: int, outputs: int) -> dict[str, Floats]:
        """By the fields of `Launch` that point to them."""
        shapes: dict[str, tuple[int, ...]] = {"logits": (steps, outputs, self._vocab_size)}
        if (drafts := spans[0].round_drafts) and (drafter := self._kernel.drafter) and drafter.vocab_size:
            rows = len(spans), drafter.span_rows or 1 + drafts
            shapes["draft_logits"] = steps, drafter.steps(drafts), *rows, drafter.vocab_size
        return {name: np.empty(shape, np.float32) for name, shape in shapes.items()}

    def _entry_point(self, spans: Sequence[Span]) -> EntryPoint:
        if spans[0].catches_up and self._kernel.drafter and self._kernel.drafter.catch_up:
            return self._kernel.drafter.catch_up
        return self._kernel.entry_point_for(sum(span.rows + span.round_drafts for span in spans))

    def _request_for(self, spans: Sequence[Span], steps: int, entry: EntryPoint) -> Request:
        expected, self._expected = self._expected, None
        if expected is None or len(spans) != len(expected[0]) or steps > 1 or not all(map(is_, spans, expected[0])):
            return self._encode(spans, steps, entry)
        expected[1].renew_last_tokens(spans)
        return expected[1]

    def _encode(self, spans: Sequence[Span], steps: int, entry: EntryPoint) -> Request:
        request = encode_request(spans, steps, self._vocab_size, picks_outputs=entry.kind == "prefill")
        return request.with_residual(spans, self._kernel.part.residual_size) if self._kernel.part else request

    def _pending_results(self, steps: int, rows: int, words: int) -> np.ndarray:
        """Mapped memory for the kernel to fill, as [step, row, word]."""
        if (needed := steps * rows * words) > len(self._results):
            self._leader.free("results")
            self._results = np.empty(0, np.int32)
            mapped = self._leader.device.allocate_mapped(max(2 * needed, 1 << 16))
            self._results, self._leader.bound["results"] = mapped
        results = self._results[:needed].reshape(steps, rows, words)
        results[:, :, 0] = results[:, :, -1] = PENDING
        return results

    def _staging_for(self, request: Request) -> NDArray[np.int32]:
        if request.mask_words > len(self._mask_staging):
            if len(self._mask_staging):
                self._mask_staging = np.empty(0, np.int32)
                self._leader.device.free(self._mask_staging_address)
            self._mask_staging, self._mask_staging_address = self._leader.device.allocate_mapped(2 * request.mask_words)
        return self._mask_staging

    def _outcomes(
        self,
        spans: Sequence[Span],
        request: Request,
        results: np.ndarray,
        copies: dict[str, Floats],
        interrupted: Callable[[], bool],
        feed: MaskFeed | None,
    ) -> Iterator[list[Outcome]]:
        """Each step's, once all its rows have their results, until the kernel has ended."""
        rows, awaited, stopping = request.result_rows, request.fields["outputs"], False
        positions, logits = [span.start for span in spans], copies.get("logits")
        for number, step in enumerate(results):
            owes_masks = feed is not None
            while True:
                if feed and owes_masks and feed.has_drafts(step, rows):
                    feed.send(step, rows, positions)
                    owes_masks = False
                if interrupted() and not stopping and number + 1 < len(results):
                    self._leader.request_stop()
                    stopping = True
                # The order matters: a kernel that has ended may have written the step just before.
                if PENDING not in step[:awaited, 0] or self._leader.device.is_idle():
                    break
                self._pause()
            if PENDING in step[:awaited, 0] and not self._is_whole_anyway(number):
                return
            words, outcomes = step.tolist(), list[Outcome]()
            for span, own, position in zip(spans, rows, positions, strict=True):
                own_logits = None if logits is None else logits[number, own.start : own.stop]
                if span.round_drafts:
                    outcome = self._round_outcome(span, position, words[own.start : own.stop])
                    draft_logits = _draft_logits(copies, number, len(outcomes))
                    outcomes.append(outcome._replace(logits=own_logits, draft_logits=draft_logits))
                elif number or span.rows == span.outputs == 1:
                    outcomes.append(span.row_outcome(position, self._result(words[own[0]], span, position), own_logits))
                else:
                    found = [self._result(words[row], span, span.stop - own.stop + row) for row in own]
                    outcomes.append(span.outcome(found, own_logits))
            yield outcomes
            if feed:
                feed.note(outcomes)
            positions = [position + outcome.fed for position, outcome in zip(positions, outcomes, strict=True)]
            if number == 0 and not spans[0].round_drafts:
                rows, awaited = [range(n, n + 1) for n in range(len(spans))], len(spans)

    def _round_outcome(self, span: Span, position: int, rows: list[list[int]]) -> Outcome:
        accepted = count_accepted(rows)
        return span.round_outcome(position, [self._result(x, span, position) for x in rows[: accepted + 1]], accepted)

    def _result(self, words: list[int], span: Span, position: int) -> Choice | None:
        return decode_result(words, span, self._vocab_size)

    def _is_whole_anyway(self, step: int) -> bool:
        """Whether a step was run to its end, although the kernel has ended and some of its rows have no result."""
        return False

    def _faults(self) -> list[FaultRecord]:
        return [record for rank in self.ranks for record in rank.faults()]

    def _of_all_ranks(self, records: Sequence[FaultRecord]) -> list[FaultRecord]:
        """Given the faults of this process's ranks, once their kernels have ended. It waits for any others."""
        return list(records)

    def _prepare(self, entry: EntryPoint, request: Request, fields: dict[str, int]) -> None:
        """A rank writes to the others from its start, so all are cleared before any is launched."""
        for rank in self.ranks:
            rank.prepare(entry, request)

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)

    @contextmanager
    def _launched(
        self,
        entry: EntryPoint,
        request: Request,
        positions: Sequence[int],
        fields: dict[str, int],
        feed: MaskFeed | None,
    ) -> Iterator[None]:
        """The kernels run during the body. All have ended afterwards, however the body ends."""
        self._prepare(entry, request, fields)
        self._last_launch: tuple[EntryPoint, int] = entry, fields["rows"]
        try:
            for rank in self.ranks:
                argument = self._argument(rank, entry, fields | {"patience_us": self.patience_us}, self._peers)
                rank.device.launch(entry.name, self._kernel.requires.sms, entry.threads, argument, entry.shared_bytes)
            yield
            # Sleeping instead of synchronizing lets Ctrl-C through.
            while not all(rank.device.is_idle() for rank in self.ranks):
                self._pause()
        except BaseException:
            # Ranks that miss one of the others give up in time. No memory may be freed while any still writes to it.
            try:
                self._leader.request_stop()
                if feed:
                    self._leader.waive_masks()
            finally:
                self._on_every_device(lambda device: device.synchronize())
                self._of_all_ranks([])
            raise
        if records := self._of_all_ranks(self._faults()):
            if feed and feed.longest_gap > self.patience_us / 2e6:
                raise StepLost
            drafter, drafts = self._kernel.drafter, fields.get("drafts")
            steps_a_round = drafter.follows + drafter.steps(drafts) + 1 if drafter and drafts else 0
            raise explain(records, entry, positions[0], steps_a_round)


def _draft_logits(copies: dict[str, Floats], round_number: int, span: int) -> Floats | None:
    """A view, as they are downloaded later: the last row of each drafting step, or all but the anchor's of the one."""
    if "draft_logits" not in copies:
        return None
    own = copies["draft_logits"][round_number, :, span]
    return own[:, -1] if len(own) > 1 or own.shape[1] == 1 else own[0, 1:]
