"""The drafters that need nothing of a model but its tokens: n-gram lookup, and any other model."""

from collections.abc import Container
from typing import Any

from mpkc.frontend.drafters.parts import Lowered, as_drafters, ending
from mpkc.frontend.model import Model, lower_model
from mpkc.ir import builder, ops
from mpkc.ir.graph import Drafter
from mpkc.kernels.drafting.ends import NgramLookup
from runtime_loader.artifact.manifest import Drafting


def lower_ngram() -> Lowered:
    """Eight rows take half the `mma`s of sixteen."""
    return Lowered(Drafter(Drafting(kind="ngram", tokens=7), ending([], NgramLookup())))


def lower_smaller_model(config: dict[str, Any], tensors: Container[str], model: Model) -> Lowered:
    """Each step feeds the token before the newest again. So the last draft of a round needs no step of its own."""
    own = lower_model(config, tensors=tensors)
    graph = as_drafters(own.graph, lambda name: name, {})
    (logits,), vocab_size = next(iter(graph.outputs.values())).inputs, min(own.vocab_size, model.vocab_size)
    draft = builder.decoder(builder.slice_last(logits, 0, vocab_size)) if vocab_size < own.vocab_size else graph
    loops = [value for value in graph.values if isinstance(value.op, ops.Final)]
    stateful = [value for value in graph.values if isinstance(value.op, ops.Attention | ops.TaskOp) and not value.loop]
    positions = min(own.max_positions, own.short_context or own.max_positions)
    rules = Drafting(kind="model", tokens=4, span_rows=2, lead=1, vocab_size=vocab_size, max_positions=positions)
    return Lowered(Drafter(rules, draft, ending([*loops, *stateful])), None, own.settings, own.tied, own.vocab_size)
