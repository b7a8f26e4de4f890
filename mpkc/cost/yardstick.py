"""The estimate of a step's time by which a build decides which of its own rewrites to keep.

It must not change. A tuning file names the stages that those rewrites make, and does not record the rewrites, so other
figures here would give a released file another kernel. Improve the prediction in `CostModel`, which overrides these.

A step streams its bytes, and meanwhile goes through a chain of hand-offs and formulas. The ring hides the shorter of
the two behind the longer, but never quite, so any gain in either counts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

from mpkc.ir import formula as f
from mpkc.ir.stages import Stage, StageGraph
from mpkc.ir.storage import BufferRef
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
    LOAD_SECONDS: ClassVar[float] = 0.5e-6
    """The time of as many loads as a thread has registers for."""
    LOADS_AT_ONCE = 48
    PASS_SECONDS = 0.1e-6
    INSTRUCTION_SECONDS: ClassVar[float] = 1e-9
    ATTEND_SECONDS: ClassVar[float] = 0.8e-6
    SPLITS_MERGED_AT_ONCE: ClassVar[int] = 128
    SM_BYTES_PER_SECOND = 60e9

    def step_seconds(self, graph: StageGraph) -> float:
        """Exchanges between GPUs come on top."""
        target, position = self.target, self.position
        streamed = streaming = chain = 0.0
        busy = (stage for stage in graph.stages if stage.busy_tasks(target.sms, position))
        for _, body in groupby(busy, key=lambda stage: (stage.segment, stage.layers)):
            stages = list(body)
            iterations = graph.runs_of(stages[0])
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
        exchanges = sum(graph.runs_of(stage) for stage in graph.stages if _sends(graph, stage))
        return float(overlapped + self.NEVER_HIDDEN * chain + exchanges * target.exchange_microseconds * 1e-6)

    @property
    def sms(self) -> int:
        return self.target.sms

    def streaming_seconds(self, stage: Stage) -> float:
        """A stage on few SMs cannot use all the bandwidth, once it needs more than their rings have fetched ahead."""
        target, size = self.target, stage.step_bytes(self.position)
        on_one_sm = size / min(target.sms, stage.busy_tasks(target.sms, self.position)) - target.shared_bytes / 2
        rate = min(self.SHARE_OF_DATA_SHEET * target.memory_bytes_per_second, target.sms * self.SM_BYTES_PER_SECOND)
        return max(size / rate, on_one_sm / self.SM_BYTES_PER_SECOND)

    def work_seconds(self, stage: Stage) -> float:
        return self.STAGE_SECONDS + stage.work_seconds(self)

    def sweep_seconds(self, formula: f.Formula, team: int) -> float:
        """As `sweep` in formula.cuh: a formula whose loads do not fit the registers repeats those that a pass needs."""
        elements, passes = ceil_div(formula.size, team), [formula.work_of_pass(n) for n in range(formula.passes)]
        batches = ceil_div(elements * f.count_loads(formula.instructions), self.LOADS_AT_ONCE)
        if batches > 1:
            batches = sum(ceil_div(elements * f.count_loads(work), self.LOADS_AT_ONCE) for work in passes)
        computing = elements * sum(map(len, passes)) * self.INSTRUCTION_SECONDS
        return batches * self.LOAD_SECONDS + (len(passes) - 1) * self.PASS_SECONDS + computing


def _sends(graph: StageGraph, stage: Stage) -> bool:
    return graph.ranks > 1 and any(x.writes and graph.buffers[x.ref.buffer].routing for x in stage.accesses(0, 1, 1))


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
