"""Marks a graph's matrices as quantized: as a checkpoint has them, or as `--quantize` asks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.names import BODY, Prefixes
from mpkc.frontend.quantization.bodies import split_bodies
from mpkc.frontend.quantization.methods import SECTION, Selection, read_quantization
from mpkc.ir import ops
from mpkc.ir.builder import Graph, Value, Weight
from runtime_loader.errors import MpkcError
from runtime_loader.weights.containers import CONTAINERS, Scheme
from runtime_loader.weights.formats import quantized_formats

__all__ = ["SECTION", "as_the_checkpoint_is_quantized", "quantized_at_load"]

MAX_BODIES = 12
"""Each body is compiled by itself, so the build's time and the kernel's size grow with their number."""
_GATE_RATIO = 32
"""A tensor with this many inputs for each output is taken for a gate."""


def quantized_at_load(graph: Graph, format: str) -> Graph:
    """Leaves the output head and gates in BF16, as quantized checkpoints do.

    Quantizing the head costs the most accuracy. A gate saves next to nothing, and each of its outputs steers many.
    """
    scheme = Scheme(format, "floats", quantized_formats()[format].default_group)

    def scheme_of(weight: Weight, layer: int) -> Scheme | None:
        outputs, inputs = weight.origin.views[0].shape
        return scheme if weight.per_iteration and outputs * _GATE_RATIO > inputs else None

    return _apply(graph, scheme_of)


def as_the_checkpoint_is_quantized(graph: Graph, config: ConfigReader, prefixes: Prefixes) -> Graph:
    if config.is_null(key(SECTION)):
        config.expect_default(key(SECTION), "no quantization")
        return graph
    select = _in_any_spelling(read_quantization(config), prefixes)

    @cache
    def scheme_of(weight: Weight, layer: int) -> Scheme | None:
        modules = (weight.origin.at(layer, expert).views[0].module for expert in sorted({0, weight.experts - 1}))
        chosen = {select(module, weight.per_iteration): module for module in modules}
        if len(chosen) > 1:
            raise MpkcError(
                f"config.json: {SECTION} treats {' and '.join(map(repr, chosen.values()))} differently, which is not "
                "supported. Use a checkpoint in which the experts of a layer are quantized alike."
            )
        return next(iter(chosen))

    split = _apply(graph, scheme_of)
    if _bodies(split) > max(_bodies(graph), MAX_BODIES):
        raise MpkcError(
            f"config.json: {SECTION} makes {_bodies(split)} kinds of layer, and the limit is {MAX_BODIES}. "
            "Use a checkpoint whose layers are quantized more alike."
        )
    return split


def _in_any_spelling(select: Selection, prefixes: Prefixes) -> Selection:
    """A config may name modules with another prefix than its tensors have. The spelling that it singles out decides."""

    def select_any(module: str, in_layer: bool) -> Scheme | None:
        unnamed = select(f"?.{module.removeprefix(BODY)}", in_layer)
        answers = (select(spelling, in_layer) for spelling in (*prefixes.spellings(module), module))
        return next((answer for answer in answers if answer != unnamed), unnamed)

    return select_any


def _apply(graph: Graph, scheme_of: Callable[[Weight, int], Scheme | None]) -> Graph:
    """Routers are never quantized. Nor is a table that rows are looked up in, and so a head that is tied to one."""
    lookups = (value for value in graph.values if isinstance(value.op, ops.Gather))
    exempt = {weight for value in (*graph.routers, *lookups) for weight in ops.weights_of(value.op)}

    def matrices(value: Value) -> list[Weight]:
        return [x for x in value.op.weights if x not in exempt] if isinstance(value.op, ops.MatMul) else []

    def schemes(body: Sequence[Value], layer: int) -> tuple[Scheme | None, ...]:
        return tuple(scheme_of(weight, layer) for value in body for weight in matrices(value))

    def mark(original: Value, value: Value) -> Value:
        if not isinstance(value.op, ops.MatMul):
            return value
        marked = {weight: _with_scheme(weight, scheme_of(weight, value.layers[0])) for weight in matrices(value)}
        return replace(value, op=replace(value.op, weights=tuple(marked.get(x, x) for x in value.op.weights)))

    return split_bodies(graph, schemes).rewrite(mark)


def _with_scheme(weight: Weight, scheme: Scheme | None) -> Weight:
    if weight.recipe:  # It starts from the values of stored codes, and its result is BF16, as groups don't survive it.
        stored = scheme if scheme and scheme.container != "floats" else None
        parts = tuple(replace(part, scheme=stored) for part in weight.recipe.parts)
        return replace(weight, recipe=replace(weight.recipe, parts=parts))
    if scheme is None or scheme.container == "floats":
        return replace(weight, scheme=scheme)
    if scheme.reordered and weight.experts > 1:
        raise MpkcError(
            f"config.json: {SECTION}.desc_act is true, which is not supported for experts. Use a model without it."
        )
    can_hold = CONTAINERS[scheme.container].can_hold
    views = tuple(x for x in weight.origin.views if can_hold(fused=x.experts > 0, transposed=x.transposed))
    if not views:
        raise MpkcError(
            f"config.json: {SECTION} quantizes {weight.origin.at(0).views[0].module!r}, which is not supported for "
            f"this model in the form of {scheme.container}. Use an unquantized checkpoint, or another quantization."
        )
    return replace(weight, scheme=scheme, views=views if weight.views else ())


def _bodies(graph: Graph) -> int:
    return sum(isinstance(value.op, ops.Carried) for value in graph.values)
