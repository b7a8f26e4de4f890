"""Marks a graph's matrices as quantized: as a checkpoint has them, or as `--quantize` asks."""

from dataclasses import replace
from itertools import product

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.names import BODY, Prefixes
from mpkc.frontend.quantization.methods import SECTION, Selection, read_quantization
from mpkc.ir import ops
from mpkc.ir.builder import Graph, Weight
from runtime_loader.errors import MpkcError
from runtime_loader.weights.containers import Scheme
from runtime_loader.weights.formats import quantized_formats

__all__ = ["SECTION", "as_the_checkpoint_is_quantized", "quantized_at_load"]


def quantized_at_load(graph: Graph, format: str) -> Graph:
    """Leaves the output head in BF16, as quantized checkpoints do: quantizing it costs the most accuracy."""
    scheme = Scheme(format, "floats", quantized_formats()[format].default_group)
    return _apply(graph, scheme, lambda module, in_layer: in_layer)


def as_the_checkpoint_is_quantized(graph: Graph, config: ConfigReader, prefixes: Prefixes) -> Graph:
    if config.is_null(key(SECTION)):
        config.expect_default(key(SECTION), "no quantization")
        return graph
    scheme, selects = read_quantization(config)
    return _apply(graph, scheme, _in_any_spelling(selects, prefixes))


def _in_any_spelling(selects: Selection, prefixes: Prefixes) -> Selection:
    """A config may name modules with another prefix than its tensors have. The spelling that it singles out decides."""

    def selects_any(module: str, in_layer: bool) -> bool:
        unnamed = selects(f"?.{module.removeprefix(BODY)}", in_layer)
        answers = (selects(spelling, in_layer) for spelling in prefixes.spellings(module))
        return next((answer for answer in answers if answer != unnamed), unnamed)

    return selects_any


def _apply(graph: Graph, scheme: Scheme, selects: Selection) -> Graph:
    """Routers are never quantized. Nor is a table that rows are looked up in, and so a head that is tied to one."""
    iterations = {
        w: value.iterations for value in graph.values if isinstance(value.op, ops.MatMul) for w in value.op.weights
    }
    lookups = (value for value in graph.values if isinstance(value.op, ops.Gather))
    exempt = {weight for value in (*graph.routers, *lookups) for weight in ops.weights_of(value.op)}

    def change(weight: Weight) -> Weight:
        if weight not in iterations or weight in exempt:
            return weight
        each = product(range(iterations[weight]), {0, weight.experts - 1})
        modules = [weight.origin.at(iteration, expert).views[0].module for iteration, expert in each]
        chosen = {selects(module, weight.per_iteration): module for module in modules}
        if len(chosen) > 1:
            raise MpkcError(
                f"config.json: {SECTION} quantizes {chosen[True]!r} but not {chosen[False]!r}, which is not supported. "
                "Use a checkpoint whose layers are all quantized alike."
            )
        if True not in chosen:
            return weight
        if scheme.reordered and weight.experts > 1:
            raise MpkcError(
                f"config.json: {SECTION}.desc_act is true, which is not supported for experts. Use a model without it."
            )
        views = tuple(view for view in weight.views if scheme.container == "floats" or not view.experts)
        return replace(weight, scheme=scheme, views=views)

    return graph.with_weights(change)
