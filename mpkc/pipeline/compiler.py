"""The whole compiler: op graph, task graph, schedule, CUDA source, cubin."""

from collections.abc import Callable, Sequence

from mpkc.codegen import nvrtc
from mpkc.codegen.describe import describe_kernel
from mpkc.codegen.source import generate_source
from mpkc.ir.graph import Graph
from mpkc.ir.printer import format_graph, format_schedule, format_tasks
from mpkc.ir.rows import BATCH_ROWS, PREFILL_BLOCK_ROWS, Rows
from mpkc.kernels.program import dump_program
from mpkc.passes import Lowered, lower
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.fitting import check_memory
from mpkc.pipeline.stored_graph import dump_graph
from mpkc.targets.target import Target
from runtime_loader.artifact.manifest import CUBIN_FILE, GRAPH_FILE, IR_FILES, PROGRAM_FILE
from runtime_loader.weights.layout import round_up


def compile_graph(graph: Graph, target: Target) -> Compiled:
    return emit(lower_entry_points(graph, target), target)


def lower_entry_points(graph: Graph, target: Target) -> list[Lowered]:
    check_memory(graph, target)
    entries = [lower(graph, target)]
    if not graph.has_token_loop:
        return entries
    if target.max_batch > 1:
        entries.append(lower(graph, target, Rows("batch", min(target.max_batch, BATCH_ROWS))))
    if target.prefill_rows > 0 and (graph.has_state or target.max_batch > BATCH_ROWS):
        # Fewer SMs take fewer rows at once, as they would be no faster with more.
        rows = min(target.prefill_rows, max(2 * PREFILL_BLOCK_ROWS, 16 * target.sms))
        rows = round_up(max(rows, target.max_batch + 1), PREFILL_BLOCK_ROWS)
        entries.append(lower(graph, target, Rows("prefill", rows, target.max_batch)))
    return entries


def emit(entries: Sequence[Lowered], target: Target) -> Compiled:
    schedules = [entry.schedule for entry in entries]
    assert len({schedule.graph.weights for schedule in schedules}) == 1, "entry points share one copy of the weights"
    source = generate_source(schedules)
    cubin = nvrtc.compile_cubin(source, target.architecture, parts=len(schedules))

    def for_each_entry(format_level: Callable[[Lowered], str]) -> str:
        return "\n".join(f"entry {x.graph.rows.kind}, {x.graph.rows.count} rows:\n{format_level(x)}" for x in entries)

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
