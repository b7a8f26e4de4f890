"""The emulator behind the protocol that a GPU also implements."""

import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpkc.emulator.drafting import Drafting
from mpkc.emulator.machine import Machine
from mpkc.emulator.memory import RankMemory, Resident, StepTable
from mpkc.emulator.weights import convert, replace_weights
from mpkc.ir.formula import Formula, ReadRow
from mpkc.ir.storage import BufferRef
from mpkc.kernels.program import program_names, read_program, read_tables
from mpkc.kernels.sampling.reference import choose, score
from runtime_loader.artifact.folder import Artifact
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.cluster.link import Group
from runtime_loader.cuda.faults import explain
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling.backend import Choice, Floats, Outcome, Span
from runtime_loader.scheduling.guide import allowed_tokens
from runtime_loader.support.progress import byte_progress, format_bytes
from runtime_loader.weights.new_tensors import Update


class Emulator:
    name = "the CPU emulator"
    needs_finite_state = False
    exact = False
    """For tests: leaves activations unrounded, so that any error beyond FP32 noise is a fault."""

    def __init__(self, artifact: Artifact, group: Group | None = None) -> None:
        """With a `group`, it runs only this process's rank."""
        self._group = group if group and group.size > 1 else None
        self._kernel, model = artifact.manifest.kernel, artifact.manifest.model
        self._vocab_size = model.vocab_size if model else 0
        self.max_spans = max(entry.spans for entry in self._kernel.entry_points)
        self._machine = cache(lambda name: Machine(read_program(artifact, name), read_tables(artifact, name)))
        self._graph = self._machine(self._kernel.entry_points[0].kind).schedule.graph
        self._tables = _tables_of(artifact) if self._group else set()
        self._residents = [Resident() for _ in range(self._graph.ranks)]
        numbers = sum(
            prod(part.shape) * part.experts * weight.copies for weight in self._graph.weights for part in weight.parts
        )
        self._own_ranks = [self._group.rank] if self._group else range(self._graph.ranks)
        self._weight_bytes = 4 * numbers * len(self._own_ranks)
        usable = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10
        self._spare_bytes = usable - self._weight_bytes
        if self._spare_bytes < 0:
            raise MpkcError(
                f"The emulator holds weights in FP32, which takes {format_bytes(self._weight_bytes)} here, and this "
                f"machine can spare {format_bytes(usable)}. Use a GPU or a smaller model."
            )

    def load_weights(self, checkpoint: Checkpoint | None) -> None:
        """Of another process's rank, it keeps the tables in which any rank may look up a row."""
        self.checkpoint = checkpoint
        with byte_progress("Loading weights", self._weight_bytes // 2) as advance:
            for number, weight in enumerate(self._graph.weights):
                each = product(weight.layers, range(weight.experts))
                copies = [convert(weight, layer, expert, checkpoint, self._graph.ranks) for layer, expert in each]
                for rank, own in enumerate(zip(*copies, strict=True)):
                    is_own = rank in self._own_ranks
                    self._residents[rank].weights.append(list(own) if is_own or number in self._tables else [])
                    advance(is_own * sum(copy.nbytes for copy in own) // 2)

    def update_weights(self, update: Update) -> None:
        replace_weights(self._graph.weights, [resident.weights for resident in self._residents], update)

    def max_rows(self, position: int) -> int:
        return max(self.max_spans, self._kernel.rows("prefill"))

    def state_capacity(self) -> int:
        """Entries take twice their bytes here, in FP32."""
        return self._spare_bytes // (2 * self._graph.ranks)

    def resize_states(self, units: Sequence[int]) -> None:
        for rank in self._own_ranks:
            self._residents[rank].make_pools(self._graph.state_parts, units)

    def run(
        self,
        spans: Sequence[Span],
        steps: int = 1,
        *,
        logits: bool = False,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Generator[list[Outcome], None, None]:
        if spans[0].round_drafts:
            yield from self._run_rounds(spans, steps, logits, interrupted)
            return
        if spans[0].catches_up:
            self._run_step("catch_up", spans)
            yield [span.outcome([]) for span in spans]
            return
        entry = None
        for _ in range(steps):
            if entry is None or entry.kind == "prefill":  # The others keep a launch as its rows get fewer.
                entry = self._kernel.entry_point_for(sum(span.rows for span in spans))
            yield (outcomes := self._step_outcomes(entry.kind, spans, logits))
            if any(map(Span.is_ended_by, spans, outcomes)) or interrupted():
                return
            spans = [span.after([outcome]) for span, outcome in zip(spans, outcomes, strict=True)]

    def relay(self, spans: Sequence[Span]) -> Floats:
        return self._run_step(self._kernel.entry_point_for(sum(span.rows for span in spans)).kind, spans).residual

    def follow(self, *call: Any) -> None:
        self._run_step(*call)

    def expect(self, spans: Sequence[Span]) -> None:
        pass

    def last_routes(self) -> NDArray[np.int64]:
        return np.array(self._routes, np.int64)

    def call(self, inputs: list[Floats], first_position: int, rows: int, pages: int) -> list[Floats]:
        """One launch of a function. Inputs and outputs have the rows first."""
        (entry,), tables = self._kernel.entry_points, [range(pages)] * len(self._kernel.states)
        spans, each = (1, rows) if entry.kind == "prefill" else (rows, 1)
        span = Span(token_ids=range(first_position + each), start=first_position, rows=each, outputs=0, tables=tables)
        memory = self._run_step(entry.kind, [span] * spans, inputs)
        refs = {x.name: BufferRef(n, "first") for n, x in enumerate(self._graph.buffers) if x.role == "output"}
        return [memory.copy_of(refs[array.name], 0)[0] for array in self._kernel.arrays[len(inputs) :]]

    def close(self) -> None:
        self._residents = []

    def _run_rounds(
        self, spans: Sequence[Span], positions: int, logits: bool, interrupted: Callable[[], bool]
    ) -> Generator[list[Outcome], None, None]:
        assert self._kernel.drafter
        drafter, stops = (
            Drafting(self._kernel.drafter, self._vocab_size, self._run_step),
            [x.start + positions for x in spans],
        )
        while True:
            drafts = drafter.draft(spans)
            verified = [span.verifying(own.tokens) for span, own in zip(spans, drafts, strict=True)]
            outcomes = self._step_outcomes("batch", verified, logits)
            yield [
                x._replace(draft_logits=own.logits if logits else None) for x, own in zip(outcomes, drafts, strict=True)
            ]
            ended = any(map(Span.is_ended_by, spans, outcomes))
            spans = [span.after([outcome]) for span, outcome in zip(spans, outcomes, strict=True)]
            if ended or any(span.start >= stop for span, stop in zip(spans, stops, strict=True)) or interrupted():
                return

    def _step_outcomes(self, program: str, spans: Sequence[Span], logits: bool) -> list[Outcome]:
        memory = self._run_step(program, spans)
        found = ([memory.logits[row] for row in rows] for rows in memory.table.outputs)
        return [self._outcome(span, own, logits) for span, own in zip(spans, found, strict=True)]

    def _run_step(self, program: str, spans: Sequence[Span], arrays: Sequence[Floats] = ()) -> RankMemory:
        """Gives its first rank. Rank 0 has the results."""
        machine, table = self._machine(program), StepTable(spans)
        ranks = [RankMemory(machine.schedule, x, table, self.exact, rank) for rank, x in enumerate(self._residents)]
        own, graph = [ranks[rank] for rank in self._own_ranks], machine.schedule.graph
        for memory in ranks:
            memory.peers, memory.arrays, memory.posted = ranks, arrays, None if memory in own else []
            if self._kernel.part:
                memory.residual = table.residual(self._kernel.part.residual_size)
        if self._group:
            self._group.tell("follow", program, [replace(span, guide=None) for span in spans])
        try:
            with np.errstate(all="ignore"):
                if waits := machine.run_step(own, lambda: self._exchange(ranks)):
                    entry = next(x for x in self._kernel.all_entry_points if x.name == machine.schedule.entry_point)
                    first_stage = machine.schedule.linkage.first_stage
                    raise explain([replace(x, stage=first_stage + x.stage) for x in waits], entry, spans[0].start)
        finally:
            ranks.clear()  # The cycle would keep all activations until the next full collection.
        self._routes = [
            np.hsplit(own[0].copy_of(routes, iteration)[0], 2)[0]
            for segment, iterations in enumerate(graph.iterations)
            for iteration in range(iterations)
            for stage in graph.stages
            if (routes := stage.chosen_experts) and stage.segment == segment and stage.runs_in(iteration)
        ]
        return own[0]

    def _exchange(self, ranks: Sequence[RankMemory]) -> bool:
        if self._group is None:
            return False
        posts = self._group.share([memory.posted or [] for memory in ranks])
        for memory in (memory for memory in ranks if memory.posted):
            memory.posted = []
        for call in (call for post in posts for call in post[self._group.rank]):
            ranks[self._group.rank].take(*call)
        return any(map(any, posts))

    def _outcome(self, span: Span, logits: list[Floats], keeps_logits: bool) -> Outcome:
        tokens, prompt = [*span.token_ids, *span.drafts], len(span.token_ids) - span.generated
        results: list[Choice | None] = []
        masks = allowed_tokens(span.guide, span.token_ids, span.drafts) if span.guide and logits else None
        with np.errstate(all="ignore"):
            for seen, row in enumerate(logits, span.stop - span.outputs + 1):
                if not np.isfinite(row.max()):
                    results.append(None)
                elif seen < len(span.token_ids):
                    results.append(score(row, tokens[seen], span.sampling))
                else:
                    early = span.end_tokens if seen - prompt < span.min_tokens else ()
                    allowed = None if masks is None else masks[seen - len(span.token_ids)]
                    history = tokens[:prompt], tokens[prompt:seen]
                    results.append(choose(row, span.sampling, *history, too_early=early, allowed=allowed))
        kept = np.array(logits, np.float32).reshape(len(logits), self._vocab_size) if keeps_logits else None
        return span.outcome(results, kept)


def _tables_of(artifact: Artifact) -> set[int]:
    """The numbers of the weights in which a program looks up rows."""
    stages = (stage for name in program_names(artifact) for stage in read_program(artifact, name).graph.stages)
    formulas = (x for stage in stages for x in stage.constants().values() if isinstance(x, Formula))
    return {x.weight.weight for formula in formulas for x in formula.instructions if isinstance(x, ReadRow)}
