"""Refuses a model that is too large for its GPUs, before the slow part of a build."""

from dataclasses import replace

from mpkc.ir.graph import Graph, Resident
from mpkc.passes import lower_to_stages
from mpkc.passes.hosts import cut_into_hosts, most_hosts
from mpkc.targets.plan import Plan
from mpkc.targets.target import MAX_GPUS, Target
from runtime_loader.errors import MpkcError, option
from runtime_loader.support.progress import format_bytes
from runtime_loader.weights.layout import ceil_div

_WORKING_BYTES = 2_000_000_000
"""For the CUDA context, the activations and a small KV cache."""


def check_memory(graph: Graph, target: Target, hosts: int = 1) -> None:
    room = target.memory_bytes - min(_WORKING_BYTES, target.memory_bytes // 10)
    if (needed := _weight_bytes(graph, target, hosts)) > room:
        plain = _weight_bytes(graph, target.model_copy(update={"compress": False}), hosts)
        size = format_bytes(needed) + (f", compressed from {format_bytes(plain)}," if plain > needed else "")
        raise MpkcError(
            f"With {_flags(target.gpus, hosts)}, the weights take {size} on each GPU. The target "
            f"{target.name} has {format_bytes(target.memory_bytes)}, of which weights can have {format_bytes(room)}. "
            + _cure(graph, target, hosts, room, needed)
        )


def _flags(gpus: int, hosts: int) -> str:
    return option("gpus", gpus) + (f" {option('hosts', hosts)}" if hosts > 1 else "")


def _weight_bytes(graph: Graph, target: Target, hosts: int = 1) -> int:
    if hosts > 1:
        return max(_weight_bytes(host.graph, target) for host in cut_into_hosts(graph, hosts, target.compress))
    weights = lower_to_stages(graph, target).weights
    if graph.drafter:
        draft = replace(graph.drafter.draft, resident=Resident(weights))
        weights = lower_to_stages(draft, target.planned(Plan())).weights
    return sum(weight.bytes * weight.copies for weight in weights)


def _cure(graph: Graph, target: Target, hosts: int, room: int, needed: int) -> str:
    if not graph.has_token_loop:
        return "A function runs on one GPU: choose a larger target, or divide the graph."
    most = min(most_hosts(graph), hosts + 2 * ceil_div(needed * target.gpus * hosts, room * MAX_GPUS))
    more_gpus = ((gpus, hosts) for gpus in range(target.gpus + 1, MAX_GPUS + 1))
    for gpus, count in (*more_gpus, *((MAX_GPUS, count) for count in range(hosts + 1, most + 1))):
        own = replace(graph, drafter=None) if count > 1 else graph
        if _weight_bytes(own, target.model_copy(update={"gpus": gpus, "plan": Plan()}), count) <= room:
            # A tuning is for one number of GPUs.
            untuned = "" if target.plan == Plan() else f" and no {option('tuning')}"
            undrafted = f" and no {option('draft')}" if own.drafter is not graph.drafter else ""
            return f"It fits with {_flags(gpus, count)}{untuned}{undrafted}."
    return f"Even {_flags(MAX_GPUS, most)} is too few: choose a larger target, or a quantized model."
