"""Compiles a kernel for each host of a model that is divided by its layers."""

from pathlib import Path

from mpkc.ir.graph import Graph
from mpkc.passes.hosts import cut_into_hosts
from mpkc.pipeline.cache import compile_cached
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.fitting import check_memory
from mpkc.targets.target import Target


def compile_for_hosts(graph: Graph, target: Target, hosts: int, cache_dir: Path | None) -> Compiled:
    """Host 0 gets the last layers: it samples, so tokens, masks and logits stay in the process that schedules."""
    check_memory(graph, target, hosts)
    *earlier, last = cut_into_hosts(graph, hosts, target.compress)
    kernels, files = [], dict[str, bytes]()
    for number, host in enumerate([last, *earlier]):
        compiled = compile_cached(host.graph, target, cache_dir).within(f"hosts/{number}/" if number else "")
        kernels.append(compiled.kernel.model_copy(update={"part": host.part}))
        files |= compiled.files
    return Compiled(kernels[0].model_copy(update={"other_hosts": tuple(kernels[1:])}), files)
