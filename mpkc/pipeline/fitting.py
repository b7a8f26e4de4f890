"""Refuses a model that is too large for its GPUs, before the slow part of a build."""

from dataclasses import replace

from mpkc.ir.graph import Graph, Resident
from mpkc.passes import lower_to_stages
from mpkc.targets.plan import Plan
from mpkc.targets.target import MAX_GPUS, Target
from runtime_loader.errors import MpkcError, option
from runtime_loader.support.progress import format_bytes

_WORKING_BYTES = 2_000_000_000
"""For the CUDA context, the activations and a small KV cache."""


def check_memory(graph: Graph, target: Target) -> None:
    room = target.memory_bytes - min(_WORKING_BYTES, target.memory_bytes // 10)
    if (needed := _weight_bytes(graph, target)) > room:
        plain = _weight_bytes(graph, target.model_copy(update={"compress": False}))
        size = format_bytes(needed) + (f", compressed from {format_bytes(plain)}," if plain > needed else "")
        raise MpkcError(
            f"With {option('gpus', target.gpus)}, the weights take {size} on each GPU. The target "
            f"{target.name} has {format_bytes(target.memory_bytes)}, of which weights can have {format_bytes(room)}. "
            + _cure(graph, target, room)
        )


def _weight_bytes(graph: Graph, target: Target) -> int:
    weights = lower_to_stages(graph, target).weights
    if graph.drafter:
        draft = replace(graph.drafter.draft, resident=Resident(weights))
        weights = lower_to_stages(draft, target.planned(Plan())).weights
    return sum(weight.bytes * weight.copies for weight in weights)


def _cure(graph: Graph, target: Target, room: int) -> str:
    if not graph.has_token_loop:
        return "A function runs on one GPU: choose a larger target, or divide the graph."
    for gpus in range(target.gpus + 1, MAX_GPUS + 1):
        if _weight_bytes(graph, target.model_copy(update={"gpus": gpus, "plan": Plan()})) <= room:
            # A tuning is for one number of GPUs.
            untuned = "" if target.plan == Plan() else f" and no {option('tuning')}"
            return f"It fits with {option('gpus', gpus)}{untuned}."
    return f"Even {option('gpus', MAX_GPUS)} is too few: choose a larger target, or a quantized model."
