"""Runs an artifact's kernels: one launch for many steps, with tokens coming back through mapped memory.

Every rank gets the same launch. Rank 0 chooses the tokens, and the host talks only to it while they run.
"""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import CUBIN_FILE, EntryKind, EntryPoint
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.device import Device, argument
from runtime_loader.cuda.faults import explain
from runtime_loader.cuda.packing import pack_weights
from runtime_loader.cuda.rank import Rank
from runtime_loader.cuda.request import PENDING, decode_result, encode_request, result_words
from runtime_loader.cuda.staging import STAGING_BYTES
from runtime_loader.cuda.time_limit import LaunchPacer, patience_us
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling.backend import Choice, Floats, Row, ends_any
from runtime_loader.support.progress import format_bytes

_POLL_SECONDS = 20e-6
_SPARE_BYTES = 512 << 20
"""Left free beside the KV pool, for requests and logits."""


class CudaBackend:
    def __init__(self, artifact: Artifact, devices: Sequence[Device]) -> None:
        """It owns the devices, one for each rank."""
        self._kernel, model = artifact.manifest.kernel, artifact.manifest.model
        self._vocab_size = model.vocab_size if model else 0
        self.max_rows, self.max_prefill_tokens = max(1, self._kernel.rows("batch")), self._kernel.rows("prefill")
        self.ranks = [Rank(number, device, self._kernel) for number, device in enumerate(devices)]
        self._leader, self._results = self.ranks[0], np.empty(0, np.int32)
        self.gpus = list({device.index: device for device in devices}.values())
        """One device of each GPU in use."""
        self._ranks_on = Counter(device.index for device in devices)
        self.name = self._describe_gpus()
        self.patience_us, self.pacer = patience_us(devices), LaunchPacer(self._kernel, devices)
        try:
            self._check_memory()
            for device, other in permutations(self.gpus, 2):
                device.reach(other.index)
            self.load_module(artifact.read(CUBIN_FILE), self._kernel.entry_points)
        except BaseException:
            self.close()
            raise

    def load_module(self, cubin: bytes, entries: Sequence[EntryPoint]) -> None:
        for rank in self.ranks:
            rank.device.load_module(cubin)
            for entry in entries if len(self.ranks) > 1 else ():
                rank.device.load_kernel(entry.name, entry.shared_bytes)

    def load_weights(self, checkpoint: Checkpoint | None) -> None:
        for rank in self.ranks:
            rank.allocate()
        pack_weights(self.ranks, self._kernel, checkpoint)

    def page_capacity(self) -> int:
        spare = min(max(0, gpu.free_bytes() - _SPARE_BYTES) // self._ranks_on[gpu.index] for gpu in self.gpus)
        return self._leader.bound["cache_pages"] + spare // max(1, self._kernel.page_bytes)

    def resize_cache(self, pages: int) -> None:
        for rank in self.ranks:
            rank.drop_cache()
        try:
            for rank in self.ranks:
                rank.make_cache(pages)
        except MpkcError:
            for rank in self.ranks:
                rank.drop_cache()
            raise

    def prefill(self, token_ids: Sequence[int], first_position: int, pages: Sequence[int], ahead: int = 0) -> None:
        while token_ids:
            count = self.pacer.units("prefill", [first_position], len(token_ids))
            part, token_ids = token_ids[:count], token_ids[count:]
            row = Row(token_ids=part, pages=pages)
            request = encode_request([row], self._vocab_size, first_position, len(token_ids) + ahead)
            with (
                self.pacer.timed("prefill", [first_position], part),
                self._launched("prefill", request, [first_position], rows=count),
            ):
                first_position += count

    def decode(
        self, rows: Sequence[Row], steps: int, interrupted: Callable[[], bool] = lambda: False
    ) -> Generator[list[Choice | None], None, None]:
        return self._decode(rows, steps, interrupted, logits=0)

    def logits(self, rows: Sequence[Row], steps: int) -> Floats:
        logits = np.empty((steps, len(rows), self._vocab_size), np.float32)
        address = self._leader.device.allocate(logits.nbytes)
        try:
            with closing(self._decode(rows, steps, lambda: False, address)) as running:
                list(running)
            self._leader.device.download(logits, address)
        finally:
            self._leader.device.free(address)
        return logits

    def last_routes(self) -> NDArray[np.int64]:
        (kind, rows), chosen = self._last_launch, []
        for routes in self._kernel.entry_point(kind).routes:
            words = np.empty(
                (routes.iterations, routes.iteration_stride // routes.row_stride, routes.row_stride), np.float32
            )
            self._leader.device.download(words, self._leader.parameters(kind)["arena"] + 4 * routes.offset)
            chosen += list(np.rint(words[:, :rows, : routes.choices]))
        return np.array(chosen, np.int64)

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

    def _decode(
        self, rows: Sequence[Row], steps: int, interrupted: Callable[[], bool], logits: int
    ) -> Generator[list[Choice | None], None, None]:
        """One launch, or several where the driver limits their time. `logits` is an address, or 0."""
        kind: EntryKind = "single" if len(rows) == 1 else "batch"
        while True:
            positions = [row.cached for row in rows]
            count, words = self.pacer.units(kind, positions, steps), result_words(rows)
            results, request = self._pending_results(count, len(rows), words), encode_request(rows, self._vocab_size)
            done: list[list[Choice | None]] = []
            with (
                self.pacer.timed(kind, positions, done),
                self._launched(
                    kind, request, positions, rows=len(rows), steps=count, result_words=words, logits=logits
                ),
            ):
                for step in self._arrivals(results, interrupted):
                    done.append([decode_result(x, row, self._vocab_size) for x, row in zip(step, rows, strict=True)])
                    yield done[-1]
            steps -= len(done)
            if not steps or len(done) < count or ends_any(rows, done[-1]) or interrupted():
                return
            rows = [row.after(choices) for row, choices in zip(rows, zip(*done, strict=True), strict=True)]
            logits += 4 * count * len(rows) * self._vocab_size if logits else 0

    def _pending_results(self, steps: int, rows: int, words: int) -> np.ndarray:
        """Mapped memory for the kernel to fill, as [step, row, word]."""
        if (needed := steps * rows * words) > len(self._results):
            self._leader.free("results")
            self._results = np.empty(0, np.int32)
            mapped = self._leader.device.allocate_mapped(max(2 * needed, 1 << 16))
            self._results, self._leader.bound["results"] = mapped
        results = self._results[:needed].reshape(steps, rows, words)
        results[:, :, 0] = PENDING
        return results

    def _arrivals(self, results: np.ndarray, interrupted: Callable[[], bool]) -> Iterator[np.ndarray]:
        """Each step's results once all its rows have them, until the kernel has ended."""
        stopping = False
        for step in results:
            while True:
                if not stopping and (stopping := interrupted()):
                    self._leader.request_stop()
                # The order matters: a kernel that has ended may have written the step just before.
                if PENDING not in step[:, 0] or self._leader.device.is_idle():
                    break
                time.sleep(_POLL_SECONDS)
            if PENDING in step[:, 0]:
                return
            yield step

    @contextmanager
    def _launched(
        self,
        kind: EntryKind,
        request: np.ndarray,
        positions: Sequence[int],
        /,
        **given: int,
    ) -> Iterator[None]:
        """The kernels run during the body. All have ended afterwards, however the body ends."""
        entry = self._kernel.entry_point(kind)
        # A rank writes to the others from its start, so all are cleared before any is launched.
        for rank in self.ranks:
            rank.prepare(entry, request)
        common = {"rows": 1, "steps": 1, "result_words": 0, "logits": 0, "patience_us": self.patience_us} | given
        self._last_launch: tuple[EntryKind, int] = kind, common["rows"]
        own = [rank.parameters(kind) for rank in self.ranks]
        common |= {f"{name}@{rank}": value for rank, values in enumerate(own) for name, value in values.items()}
        try:
            for rank in self.ranks:
                fields = argument(*map((common | own[rank.number]).__getitem__, entry.parameters))
                rank.device.launch(entry.name, self._kernel.requires.sms, entry.threads, fields, entry.shared_bytes)
            yield
            # Sleeping instead of synchronizing lets Ctrl-C through.
            while not all(rank.device.is_idle() for rank in self.ranks):
                time.sleep(_POLL_SECONDS)
        except BaseException:
            # Ranks that miss one of the others give up in time. No memory may be freed while any still writes to it.
            try:
                self._leader.request_stop()
            finally:
                self._on_every_device(lambda device: device.synchronize())
            raise
        if records := [record for rank in self.ranks for record in rank.faults()]:
            raise explain(records, entry, positions)
