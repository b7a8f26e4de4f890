"""The emulator behind the protocol that a GPU also implements."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import product
from math import prod

import numpy as np
from numpy.typing import NDArray

from mpkc.emulator.machine import Machine
from mpkc.emulator.state import Resident, State
from mpkc.emulator.weights import convert
from mpkc.ir.storage import BufferRef
from mpkc.kernels.program import read_program, read_tables
from mpkc.kernels.sampling.reference import choose
from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import EntryKind
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cuda.faults import Fault, FaultRecord, explain
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling.backend import Choice, Floats, Row, ends_any
from runtime_loader.support.progress import byte_progress, format_bytes


class Emulator:
    name = "the CPU emulator"
    exact = False
    """For tests: leaves activations unrounded, so that any error beyond FP32 noise is a fault."""

    def __init__(self, artifact: Artifact) -> None:
        self._kernel = artifact.manifest.kernel
        self.max_rows, self.max_prefill_tokens = max(1, self._kernel.rows("batch")), self._kernel.rows("prefill")
        self._machine = cache(lambda kind: Machine(read_program(artifact, kind), read_tables(artifact, kind)))
        self._graph = self._machine(self._kernel.entry_points[0].kind).schedule.graph
        self._memories = [Resident() for _ in range(self._graph.ranks)]
        numbers = sum(
            prod(part.shape) * part.experts * weight.copies for weight in self._graph.weights for part in weight.parts
        )
        self._weight_bytes = 4 * numbers * self._graph.ranks
        usable = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10
        self._spare_bytes = usable - self._weight_bytes
        if self._spare_bytes < 0:
            raise MpkcError(
                f"The emulator holds weights in FP32, which takes {format_bytes(self._weight_bytes)} here, and this "
                f"machine can spare {format_bytes(usable)}. Use a GPU or a smaller model."
            )

    def load_weights(self, checkpoint: Checkpoint | None) -> None:
        with byte_progress("Loading weights", self._weight_bytes // 2) as advance:
            for weight in self._graph.weights:
                each = product(range(weight.copies), range(weight.experts))
                copies = [convert(weight, copy, expert, checkpoint, self._graph.ranks) for copy, expert in each]
                for memory, own in zip(self._memories, zip(*copies, strict=True), strict=True):
                    memory.weights.append(list(own))
                    advance(sum(copy.nbytes for copy in own) // 2)

    def page_capacity(self) -> int:
        return self._spare_bytes // max(1, 2 * self._kernel.page_bytes * self._graph.ranks)

    def resize_cache(self, pages: int) -> None:
        for memory in self._memories:
            memory.pages, memory.pools = pages, {}

    def prefill(self, token_ids: Sequence[int], first_position: int, pages: Sequence[int], ahead: int = 0) -> None:
        padded, stop = [0] * first_position + list(token_ids) + [0] * ahead, first_position + len(token_ids)
        rows = [Row(token_ids=padded, cached=position, pages=pages) for position in range(first_position, stop)]
        with self._launch("prefill", rows) as state:
            self._run_step(state)

    def decode(
        self, rows: Sequence[Row], steps: int, interrupted: Callable[[], bool] = lambda: False
    ) -> Generator[list[Choice | None], None, None]:
        for _, choices in self._steps(rows, steps):
            yield choices
            if ends_any(rows, choices) or interrupted():
                return

    def logits(self, rows: Sequence[Row], steps: int) -> Floats:
        return np.stack([logits for logits, _ in self._steps(rows, steps)])

    def last_routes(self) -> NDArray[np.int64]:
        return np.array([[rows[n] for n in sorted(rows)] for _, rows in sorted(self._routes.items())], np.int64)

    def call(self, inputs: list[Floats], positions: Sequence[int], pages: int) -> list[Floats]:
        """One launch of a function. Inputs and outputs have the rows first."""
        tokens = range(positions[-1] + 1)
        rows = [Row(token_ids=tokens, cached=position, pages=range(pages)) for position in positions]
        with self._launch(self._graph.rows.kind, rows) as state:
            for peer in state.peers:
                peer.arrays = inputs
            self._run_step(state)
        slots = {x.name: BufferRef(n, "first") for n, x in enumerate(self._graph.buffers) if x.role == "output"}
        return [state.read(slots[array.name], slice(None)) for array in self._kernel.arrays[len(inputs) :]]

    def close(self) -> None:
        self._memories = []

    @contextmanager
    def _launch(self, kind: EntryKind, rows: Sequence[Row]) -> Iterator[State]:
        """Gives rank 0, which has the results."""
        schedule = self._machine(kind).schedule
        states = [State(schedule, memory, rows, self.exact, rank) for rank, memory in enumerate(self._memories)]
        for state in states:
            state.peers = states
        try:
            yield states[0]
        finally:
            states.clear()  # The cycle would keep all activations until the next full collection.

    def _steps(self, rows: Sequence[Row], steps: int) -> Iterator[tuple[Floats, list[Choice | None]]]:
        tokens = [list(row.token_ids) for row in rows]
        with self._launch("single" if len(rows) == 1 else "batch", rows) as state:
            for _ in range(steps):
                self._run_step(state)
                logits = np.stack([state.logits[n] for n in range(len(rows))])
                if (failed := np.flatnonzero(~np.isfinite(logits.max(axis=1)))).size:
                    raise self._fault([FaultRecord(0, Fault.LOGITS, state.step, 0, 0, int(failed[0]))], state)
                choices: list[Choice | None] = [None] * len(rows)
                for n, (row, known) in enumerate(zip(rows, tokens, strict=True)):
                    if state.position[n] + 1 == len(known):
                        prompt = len(row.token_ids) - row.generated
                        with np.errstate(all="ignore"):
                            choices[n] = choice = choose(logits[n], row.sampling, known[:prompt], known[prompt:])
                        known.append(choice.token)
                    state.token[n] = known[state.position[n] + 1]
                yield logits, choices
                for peer in state.peers:
                    peer.step, peer.position, peer.token = peer.step + 1, peer.position + 1, state.token

    def _run_step(self, state: State) -> None:
        with np.errstate(all="ignore"):
            if waits := self._machine(state.schedule.graph.rows.kind).run_step(state.peers):
                raise self._fault(waits, state)
        self._routes = state.routes

    def _fault(self, records: list[FaultRecord], state: State) -> Exception:
        entry = self._kernel.entry_point(state.schedule.graph.rows.kind)
        return explain(records, entry, [row.cached for row in state.rows])
