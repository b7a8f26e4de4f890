"""Attention, as one op or spelled out, with the repeated heads and the appended token that usually lead up to it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from mpkc.graph import Graph
from mpkc.ir.cache_entry import MAX_NARROW_SIZE, CacheEntry
from mpkc.ir.graph import Value
from mpkc.torch_backend.arithmetic import is_number
from mpkc.torch_backend.nodes import (
    Layout,
    Op,
    Operand,
    Size,
    UnsupportedError,
    arguments,
    is_aten,
    is_barrier,
    name_of,
    shape_of,
    with_inputs,
)
from mpkc.torch_backend.shapes import PERMUTATIONS, RESHAPES, permutation_of

_BATCH, _LENGTH = 0, 2
"""Axes of [batch, heads, length, size]."""


@dataclass
class _Attention:
    absorbed: list[Node] = field(default_factory=list)

    def take(self, node: Node) -> dict[str, Any]:
        self.absorbed.append(node)
        return arguments(node)

    def without_copies(self, node: Node) -> Node:
        while is_aten(node, "to", "type_as", "contiguous", "clone", "dropout") and not is_barrier(node):
            node = next(iter(self.take(node).values()))
        return node

    def without_repeats(self, node: Node) -> Node:
        """Keys or values before their heads were repeated. The kernel lets neighbouring queries share a head."""
        node = self.without_copies(node)
        if is_aten(node, "repeat_interleave") and isinstance(node.args[1], int) and arguments(node)["dim"] in (1, -3):
            return self.take(node)["self"]
        if is_aten(node, *RESHAPES) and is_aten(expanded := node.args[0], "expand"):
            path, source = [node, expanded], expanded.args[0]
            (batch, _, length, size), wide = shape_of(node), shape_of(expanded)
            own = (batch, wide[1], length, size)
            is_grouped = (
                len(wide) == 5 and (*wide[:2], *wide[3:]) == own and shape_of(source) == (*own[:2], 1, *own[2:])
            )
            while (
                is_grouped and shape_of(source) != own and is_aten(source, "slice", *RESHAPES) and _keeps_size(source)
            ):
                path, source = [*path, source], source.args[0]
            if is_grouped and shape_of(source) == own:
                self.absorbed += path
                return source
        return node

    def without_new_token(self, node: Node) -> list[Node]:
        """The past, and the token if one is appended to it."""
        if is_aten(node, "cat") and arguments(node)["dim"] % 4 == _LENGTH:
            parts = node.args[0]
            if (
                [len(shape_of(x)) for x in parts] == [4, 4]
                and shape_of(parts[1])[_LENGTH] == 1
                and shape_of(parts[0])[_LENGTH] != 0
            ):
                return list(self.take(node)["tensors"])
        return [node]

    def op(self, queries: Node, keys: Node, values: Node, scale: float | None, is_causal: bool) -> Op:
        if {len(shape_of(x)) for x in (queries, keys, values)} != {4}:
            raise UnsupportedError("its operands are not [batch, heads, length, size]")
        keys, values = self.without_repeats(keys), self.without_repeats(values)
        (batch, heads, length, size), (cache_batch, cache_heads, cache_length, _) = shape_of(queries), shape_of(keys)
        if not all(isinstance(n, int) for n in (heads, cache_heads, size)) or size > MAX_NARROW_SIZE:
            raise UnsupportedError(f"its heads change size, or are larger than {MAX_NARROW_SIZE}")
        pairs = [*zip(shape_of(keys), shape_of(values), strict=True), *[(batch, cache_batch)] * (cache_batch != 1)]
        if heads % cache_heads or not all(_may_be_equal(*pair) for pair in pairs):
            raise UnsupportedError("its keys and values differ in shape, or do not fit its queries")
        if scale is not None and not (is_number(scale) and scale > 0):
            raise UnsupportedError("its scale is not a positive constant")
        axes = (_BATCH, None, _LENGTH, None)

        def by_head(g: Graph, *operands: Value) -> list[Value]:
            return [g.reshape(x, -1, size) for x in operands]

        def over_rows(g: Graph, layout: Layout, *operands: Value) -> Value:
            if length != 1:
                return g.attention(*by_head(g, *operands), scale=scale)
            return g.reshape(operands[2], -1, 1, size) * g.reshape(g.constant([1] * (heads // cache_heads)), -1, 1)

        def over_cache(g: Graph, layout: Layout, queries: Value, keys: Value, values: Value, *own: Value) -> Value:
            if own:
                return g.attention(*by_head(g, queries, *own), past=(keys, values), scale=scale)
            return g.attention(by_head(g, queries)[0], keys, values, scale=scale)

        if length == cache_length and (is_causal or length == 1):
            operands = [Operand(x, axes) for x in (queries, keys, values)]
            return Op(
                operands, (_BATCH, _LENGTH), over_rows, anchors=True, is_sequence=length != 1, absorbed=self.absorbed
            )
        if length != 1 or is_causal:
            raise UnsupportedError("it is neither causal over its own tokens, nor one token over a cache")
        if CacheEntry(size).padded_size != size:
            raise UnsupportedError("a cache needs heads of a multiple of 16 up to 128, or of 32 above")
        absorbed, parts = list(self.absorbed), [self.without_new_token(x) for x in (keys, values)]
        if len(parts[0]) != len(parts[1]):
            self.absorbed, parts = absorbed, [[keys], [values]]
        past = [Operand(x[0], (_BATCH, None, None, None), is_cache=True) for x in parts]
        own = [Operand(x[1], axes) for x in parts if len(x) > 1]
        return Op([Operand(queries, axes), *past, *own], (_BATCH,), over_cache, anchors=True, absorbed=self.absorbed)


def fused_attention(node: Node) -> Op:
    args = arguments(node)
    if args["attn_mask"] is not None or args["dropout_p"]:
        raise UnsupportedError("it has a mask or dropout. mpkc takes is_causal, or a slice of the cache")
    return _Attention().op(args["query"], args["key"], args["value"], args["scale"], args["is_causal"])


def spelled_out_attention(node: Node) -> Op | None:
    """softmax(q k^T c) v, where the scores may get a causal mask that the graph itself makes."""
    found, scale, is_causal = _Attention(), 1.0, False
    weights = found.without_copies(node.args[0])
    if not is_aten(weights, "softmax") or len(shape_of(weights)) != 4 or weights.args[1] % 4 != 3:
        return None
    scores = found.without_copies(found.take(weights)["self"])
    if is_aten(scores, "masked_fill") and scores.args[2] == -math.inf and _is_causal(scores.args[1], scores):
        scores, is_causal = found.without_copies(found.take(scores)["self"]), True
    if is_aten(scores, "mul", "div") and is_number(factor := scores.args[1]) and factor and not scores.kwargs:
        scale = factor if name_of(scores) == "mul" else 1 / factor
        scores = found.without_copies(found.take(scores)["self"])
    keys: Any = scores.args[1] if is_aten(scores, "matmul") else None
    if not is_aten(keys, *PERMUTATIONS) or permutation_of(keys) != [0, 1, 3, 2]:
        raise UnsupportedError("its scores are not q @ k^T times a constant. Use scaled_dot_product_attention")
    return found.op(found.take(scores)["self"], found.take(keys)["self"], node.args[1], scale, is_causal)


def _may_be_equal(size: Size, other: Size) -> bool:
    """Dynamo gives each input's open sizes names of their own. The call checks that they agree."""
    return bool(size == other) or not (isinstance(size, int) or isinstance(other, int))


def _keeps_size(node: Node) -> bool:
    return bool(math.prod(shape_of(node)) == math.prod(shape_of(node.args[0])))


def _is_causal(mask: Node, scores: Node) -> bool:
    """Only a mask that depends on no input can be known here."""
    nodes, results = with_inputs(mask), dict[Node, Any]()
    if any(node.op != "call_function" or is_barrier(node) or any(map(is_barrier, node.users)) for node in nodes):
        raise UnsupportedError("its mask depends on an input. Use scaled_dot_product_attention with is_causal")
    with unset_fake_temporarily():
        for node in nodes:
            positional, named = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            results[node] = node.target(*positional, **named)
        hidden = results[mask]
        if hidden.shape[-2:] != shape_of(scores)[-2:]:
            return False
        return bool((hidden == torch.ones_like(hidden).triu(1)).all())
