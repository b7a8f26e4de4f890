"""The whole compiler: op graph, task graph, schedule, CUDA source, cubin."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mpkc.codegen import nvrtc
from mpkc.codegen.describe import describe_kernel
from mpkc.codegen.source import generate_source
from mpkc.ir.graph import Drafter, Graph, Resident
from mpkc.ir.printer import format_graph, format_schedule, format_tasks
from mpkc.ir.rows import BATCH_ROWS, PREFILL_BLOCK_ROWS, Rows
from mpkc.kernels.drafting.hidden import with_taps
from mpkc.kernels.program import dump_program
from mpkc.passes import Lowered, lower
from mpkc.passes.linking import link
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.fitting import check_memory
from mpkc.pipeline.stored_graph import dump_graph
from mpkc.targets.target import Target
from runtime_loader.artifact.manifest import CUBIN_FILE, GRAPH_FILE, IR_FILES, PROGRAM_FILE
from runtime_loader.weights.layout import round_up


def compile_graph(graph: Graph, target: Target, on_stage: Callable[[str], None] = lambda stage: None) -> Compiled:
    on_stage("1/2, scheduling and proving")
    entries = lower_entry_points(graph, target)
    on_stage("2/2, making machine code")
    return emit(entries, target)


def lower_entry_points(graph: Graph, target: Target) -> list[Lowered]:
    """The model's programs, and then its drafter's."""
    check_memory(graph, target)
    if graph.drafter:
        return _lower_with_drafter(graph, graph.drafter, target)
    return [lower(graph, target, rows) for rows in _entry_rows(graph, target)]


def _entry_rows(graph: Graph, target: Target) -> Iterator[Rows]:
    yield graph.rows
    if graph.has_token_loop and target.max_batch > 1:
        yield Rows("batch", min(target.max_batch, BATCH_ROWS))
    if graph.has_token_loop and target.prefill_rows > 0 and (graph.has_state or target.max_batch > BATCH_ROWS):
        yield Rows("prefill", _prefill_rows(target), target.max_batch)


def _prefill_rows(target: Target) -> int:
    """Fewer SMs take fewer rows at once, as they would be no faster with more."""
    rows = min(target.prefill_rows, max(2 * PREFILL_BLOCK_ROWS, 16 * target.sms))
    return round_up(max(rows, target.max_batch + 1), PREFILL_BLOCK_ROWS)


def _lower_with_drafter(graph: Graph, drafter: Drafter, target: Target) -> list[Lowered]:
    # Each row of a round is an output, and a kernel holds as many of those as it holds sequences.
    round_rows = min(BATCH_ROWS, target.max_batch * (1 + drafter.rules.tokens))
    target, tapped = target.model_copy(update={"max_batch": max(target.max_batch, round_rows)}), with_taps(graph)
    entries = [
        replace(lower(tapped, target, replace(rows, role="verify") if rows.kind == "batch" else rows), original=graph)
        for rows in _entry_rows(graph, target)
    ]
    programs = [(drafter.draft, Rows("batch", round_rows, role="draft", rewinds=drafter.rules.span_rows > 0))]
    if drafter.follow:
        programs += [(drafter.follow, Rows("batch", round_rows, role="follow"))] * drafter.rules.follows
        programs += [(drafter.follow, Rows("prefill", _prefill_rows(target), role="catch_up"))]
    for own, rows in programs:
        earlier = entries[-1].schedule.graph
        entries.append(lower(replace(own, resident=Resident(earlier.weights, earlier.state_parts)), target, rows))
    linked = link([entry.schedule for entry in entries], drafter.rules, target)
    return [replace(entry, schedule=schedule) for entry, schedule in zip(entries, linked, strict=True)]


def emit(entries: Sequence[Lowered], target: Target) -> Compiled:
    schedules = [entry.schedule for entry in entries]
    assert len({schedule.graph.weights for schedule in schedules}) == 1, "entry points share one copy of the weights"
    source = generate_source(schedules)
    cubin = nvrtc.compile_cubin(source, target.architecture, parts=len({x.kernel for x in schedules}))

    def for_each_entry(format_level: Callable[[Lowered], str]) -> str:
        return "\n".join(f"entry {x.schedule.name}, {x.graph.rows.count} rows:\n{format_level(x)}" for x in entries)

    texts = {
        "graph": for_each_entry(lambda entry: format_graph(entry.graph)),
        "tasks": for_each_entry(lambda entry: format_tasks(entry.tasks)),
        "schedule": for_each_entry(lambda entry: format_schedule(entry.schedule)),
        "source": source,
    }
    files = {CUBIN_FILE: cubin.data, PROGRAM_FILE: dump_program(schedules)}
    files[GRAPH_FILE] = dump_graph(entries[0].original, target)
    files |= {IR_FILES[level]: text.encode() for level, text in texts.items()}
    return Compiled(describe_kernel(entries[0].original, schedules, target, cubin), files)
