"""Reads which layers have a sliding window, and its size."""

from collections.abc import Callable
from dataclasses import dataclass

from mpkc.frontend.config import ConfigReader, key
from mpkc.ir.builder import Window
from runtime_loader.artifact.settings import Condition, Lookup
from runtime_loader.errors import MpkcError

Conditions = tuple[Condition, ...]

SLIDING, FULL = "sliding_attention", "full_attention"
_UNLISTED = Condition(lookup=key("layer_types"), relation="equals", operand=None)


@dataclass(frozen=True)
class WindowRule:
    """How a family's config says which layers have a sliding window."""

    if_unlisted: Callable[[int], Conditions | None] = lambda layer: ()
    """When a layer slides without `layer_types`; None for never. If any layer does, the first or the last does."""
    enabled: Conditions = ()
    default_size: int | None = 4096
    heeds_list: bool = True

    def alternatives(self, layer: int) -> tuple[Conditions, ...]:
        listed = Condition(lookup=key(f"layer_types.{layer}"), relation="equals", operand=SLIDING)
        unlisted = self.if_unlisted(layer)
        return (*self.enabled, listed), *([] if unlisted is None else [(*self.enabled, _UNLISTED, *unlisted)])


def in_upper_layers_if_enabled(config: ConfigReader, default_first_layer: int = 28) -> WindowRule:
    switch, first_layer = key("use_sliding_window", False), key("max_window_layers", default_first_layer)
    if config.unrecorded.flag(switch):
        config.unrecorded.integer(first_layer, minimum=0)
    return WindowRule(
        lambda layer: (Condition(lookup=first_layer, relation="below", operand=layer + 1),),
        enabled=(Condition(lookup=switch, relation="equals", operand=True),),
    )


def read_window(config: ConfigReader, rule: WindowRule | None, layers: int, context_length: int) -> Window:
    """A window that no sequence of `context_length` can outgrow counts as none.

    Without a rule, all layers must have full attention, unless the family has read `layer_types` itself.
    """
    if rule is None:
        if not any(setting.lookup.is_list and "layer_types" in setting.lookup.paths for setting in config.settings):
            _expect_layer_types(config, FULL)
        return Window()
    any_listed = (*rule.enabled, Condition(lookup=key("layer_types"), relation="contains", operand=SLIDING))
    any_slides = (any_listed, *rule.alternatives(0)[1:], *rule.alternatives(layers - 1)[1:])
    size = key("sliding_window", rule.default_size)
    if not rule.heeds_list and not config.is_null(size.model_copy(update={"only_if": (rule.enabled,)})):
        config.expect_default(key("layer_types"), "the same attention in every layer")
    if config.unrecorded.optional_size(size.model_copy(update={"only_if": any_slides})) is None:
        _expect_layer_types(config, FULL)
    else:
        _expect_layer_types(config, FULL, SLIDING)

    outgrown = Condition(lookup=size, relation="below", operand=context_length)
    in_force = size.model_copy(update={"only_if": tuple((*conditions, outgrown) for conditions in any_slides)})
    if (tokens := config.optional_size(in_force)) is None:
        return Window()
    return Window(
        tokens, tuple(layer for layer, slides in enumerate(sliding_layers(config, rule, layers)) if not slides)
    )


def sliding_layers(config: ConfigReader, rule: WindowRule, layers: int) -> list[bool]:
    if not config.is_null(key("layer_types")) and config.is_null(key(f"layer_types.{layers - 1}")):
        raise MpkcError(f"config.json: layer_types is too short. It must have num_hidden_layers entries, {layers}.")
    lookups = (
        Lookup(paths=(f"layer_types.{n}",), default=SLIDING, only_if=rule.alternatives(n)) for n in range(layers)
    )
    return list(map(config.is_set, lookups))


def _expect_layer_types(config: ConfigReader, *supported: str) -> None:
    config.expect_default(Lookup(paths=("layer_types",), ignored_items=supported), f"{' or '.join(supported)} layers")
