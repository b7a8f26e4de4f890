"""The estimate of a step's time by which a build decides which of its own rewrites to keep.

It must not change. A tuning file names the stages that those rewrites make, and does not record the rewrites, so other
figures here would give a released file another kernel. Improve the prediction in `CostModel`, which overrides these.

A step streams its bytes, and meanwhile goes through a chain of hand-offs and formulas. The ring hides the shorter of
the two behind the longer, but never quite, so any gain in either counts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mpkc.ir import formula as f
from mpkc.ir.stages import THREADS, WARPS, Stage, StageGraph
from mpkc.ir.storage import BufferRef
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.kernels.elementwise.tasks import Map
from mpkc.kernels.matmul.tasks import SingleMatmulBase, WideMatmulBase
from mpkc.targets.target import Target
from runtime_loader.weights.layout import ceil_div


@dataclass(frozen=True)
class Yardstick:
    target: Target
    position: int = 0
    """The tokens in the KV cache."""

    SHARE_OF_DATA_SHEET = 0.94
    HANDOFF_SECONDS = 1.55e-6
    OVERLAP_POWER = 16
    NEVER_HIDDEN = 0.01
    STAGE_SECONDS = 0.2e-6
    LOAD_SECONDS = 0.5e-6
    """The time of as many loads as a thread has registers for."""
    LOADS_AT_ONCE = 48
    PASS_SECONDS = 0.1e-6
    INSTRUCTION_SECONDS = 1e-9
    ATTEND_SECONDS = 0.8e-6
    SPLITS_MERGED_AT_ONCE = 128
    SM_BYTES_PER_SECOND = 60e9

    def step_seconds(self, graph: StageGraph) -> float:
        """Exchanges between GPUs come on top."""
        target, position = self.target, self.position
        streamed = streaming = chain = 0.0
        for segment, iterations in enumerate(graph.iterations):
            stages = [stage for stage in graph.stages if stage.segment == segment and not _is_idle(stage, position)]
            streams = [self.streaming_seconds(stage) for stage in stages]
            links = [
                waits * self.HANDOFF_SECONDS + self.work_seconds(stage)
                for stage, waits in zip(stages, _lengthen_the_chain(stages), strict=True)
            ]
            if iterations > 1:
                streams, links = [iterations * sum(streams)], [iterations * sum(links)]
            for own_streaming, own_chain in zip(streams, links, strict=True):
                # A stage ends only after its bytes have come, and nothing hides the chain after the last of them.
                streamed, chain = streamed + own_streaming, chain + own_chain
                streaming = max(streamed, streaming + own_chain * (streaming > 0))
        longer = max(streaming, chain)
        overlapped = longer * (1 + (min(streaming, chain) / longer) ** self.OVERLAP_POWER) ** (1 / self.OVERLAP_POWER)
        exchanges = sum(graph.iterations[buffer.segment] for buffer in graph.buffers if buffer.routing)
        return float(overlapped + self.NEVER_HIDDEN * chain + exchanges * target.exchange_microseconds * 1e-6)

    def tasks(self, stage: Stage) -> int:
        """Those that have something to do."""
        if isinstance(stage, Attend):
            return min(stage.units, stage.groups * stage.rows.count * stage.variant(self.position))
        return stage.section_tasks(self.target.sms) * (stage.units // stage.section_units)

    def streaming_seconds(self, stage: Stage) -> float:
        """A stage on few SMs cannot use all the bandwidth, once it needs more than their rings have fetched ahead."""
        target, position = self.target, self.position
        if isinstance(stage, Attend):
            tokens = stage.cache.tokens(position) - stage.window.first_visible(position, 0)
            size = stage.rows.count * stage.groups * tokens * stage.cache.token_bytes
        else:
            size = stage.streamed_bytes(0, 1, position) * stage.units
        on_one_sm = size / min(target.sms, self.tasks(stage)) - target.shared_bytes / 2
        rate = min(self.SHARE_OF_DATA_SHEET * target.memory_bytes_per_second, target.sms * self.SM_BYTES_PER_SECOND)
        return max(size / rate, on_one_sm / self.SM_BYTES_PER_SECOND)

    def work_seconds(self, stage: Stage) -> float:
        target, position, tasks = self.target, self.position, self.tasks(stage)
        match stage:
            case Map(formula=formula):
                is_shared = formula.size > 512 and stage.rows.kind != "prefill"
                team = 1 if formula.size == 1 else THREADS if is_shared else THREADS // WARPS
                vectors = ceil_div(formula.vectors * stage.rows.count, min(tasks, target.sms))
                return self.STAGE_SECONDS + ceil_div(vectors, THREADS // team) * self.sweep_seconds(formula, team)
            case SingleMatmulBase(operand=operand, epilogue=epilogue):
                epilogue_seconds = len(epilogue.instructions) * self.INSTRUCTION_SECONDS
                return self.STAGE_SECONDS + self.sweep_seconds(operand, THREADS) + epilogue_seconds
            case WideMatmulBase(epilogue=epilogue):
                work = epilogue.work_of_pass(0)
                outputs = ceil_div(stage.rows.count * epilogue.vectors, target.sms * THREADS)
                loading = ceil_div(tasks, target.sms) * _loads(work) * self.LOAD_SECONDS
                return self.STAGE_SECONDS + loading + outputs * len(work) * self.INSTRUCTION_SECONDS
            case Attend():
                turns = ceil_div(stage.groups * stage.rows.count * stage.variant(position), min(tasks, target.sms))
                turn_seconds = self.ATTEND_SECONDS + self.sweep_seconds(stage.queries, THREADS // WARPS)
                return self.STAGE_SECONDS + turns * turn_seconds
            case Merge():
                turns = ceil_div(stage.rows.count * stage.splits, self.SPLITS_MERGED_AT_ONCE)
                return self.STAGE_SECONDS + turns * ceil_div(stage.units, tasks * WARPS) * self.LOAD_SECONDS
        return self.STAGE_SECONDS

    def sweep_seconds(self, formula: f.Formula, team: int) -> float:
        """As `sweep` in formula.cuh: a formula whose loads do not fit the registers repeats those that a pass needs."""
        elements, passes = ceil_div(formula.size, team), [formula.work_of_pass(n) for n in range(formula.passes)]
        batches = ceil_div(elements * _loads(formula.instructions), self.LOADS_AT_ONCE)
        if batches > 1:
            batches = sum(ceil_div(elements * _loads(work), self.LOADS_AT_ONCE) for work in passes)
        computing = elements * sum(map(len, passes)) * self.INSTRUCTION_SECONDS
        return batches * self.LOAD_SECONDS + (len(passes) - 1) * self.PASS_SECONDS + computing


def _is_idle(stage: Stage, position: int) -> bool:
    return isinstance(stage, Merge) and stage.variant(position) == 1


def _loads(instructions: Sequence[f.Instruction]) -> int:
    return sum(isinstance(instruction, f.Read) for instruction in instructions)


def _lengthen_the_chain(stages: list[Stage]) -> Iterator[bool]:
    """For each stage: whether it adds to the longest chain in which each uses a buffer of the one before."""
    levels: dict[int, int] = {}
    deepest = 0
    for stage in stages:
        own = {name: ref.buffer for name, ref in vars(stage).items() if isinstance(ref, BufferRef)}
        level = 1 + max((levels.get(buffer, 0) for buffer in (*own.values(), *_buffers_read(stage))), default=0)
        levels |= {buffer: level for name, buffer in own.items() if name == "output" or buffer not in levels}
        yield level > deepest
        deepest = max(deepest, level)


def _buffers_read(stage: Stage) -> Iterator[int]:
    for formula in vars(stage).values():
        if isinstance(formula, f.Formula):
            yield from (read.ref.buffer for read in formula.instructions if isinstance(read, f.ReadBuffer))
