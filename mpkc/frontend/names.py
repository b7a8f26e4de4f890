"""The names of a decoder's tensors, and the prefixes that a checkpoint may give them."""

from dataclasses import dataclass, replace

from mpkc.ir.builder import Graph, Weight

BODY = "model."
EMBEDDINGS = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"
LAYER = "model.layers.{}"


@dataclass(frozen=True)
class Prefixes:
    """Each is one that transformers has saved, the usual one first."""

    body: tuple[str, ...] = (BODY,)
    """What stands in the place of `model.`."""
    head: tuple[str, ...] = ("",)
    """What stands before `lm_head`."""
    head_is_optional: bool = False
    """Whether the embeddings stand in for a head that is not stored."""

    def spellings(self, name: str) -> list[str]:
        if name.startswith(BODY):
            return [prefix + name.removeprefix(BODY) for prefix in self.body]
        return [prefix + name for prefix in self.head]

    def applied_to(self, graph: Graph) -> Graph:
        """The weights keep their names, and get a view for each spelling."""

        def respell(weight: Weight) -> Weight:
            views = weight.origin.views
            if self.head_is_optional and weight.name == OUTPUT_HEAD and not weight.scheme:
                views = (*views, replace(views[0], tensor=EMBEDDINGS))
            spelled = (replace(view, tensor=name) for view in views for name in self.spellings(view.tensor))
            return replace(weight, views=tuple(spelled))

        return graph if self == Prefixes() else graph.with_weights(respell)
