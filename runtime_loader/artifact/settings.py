"""Lookups in config.json, stored as data so that the loader can repeat them without knowing any model."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from runtime_loader.errors import MpkcError

_ABSENT: Any = object()


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Lookup(_Frozen):
    """How to find one value in a config, however the config spells it."""

    paths: tuple[str, ...]
    """Dotted paths of keys or list positions, tried in order. One that starts with a dot is relative to the section."""
    name: str | None = None
    """For messages, if not the first path."""
    sections: tuple[str, ...] = ()
    """Where the section may be. The first that is not empty is the section, and the others are not read."""
    default: JsonValue = None
    if_null: JsonValue = None
    synonyms: dict[str, str] = {}
    ignored_items: tuple[str, ...] = ()
    """Left out of a list. A list of nothing else counts as absent."""
    only_if: tuple[tuple["Condition", ...], ...] = ((),)
    """The value is null unless all the conditions of one of these alternatives hold."""
    scope: str = ""
    """The object in which the paths, sections and conditions start. A config without it has them at the top level."""
    is_list: bool = False
    """Whether a string stands for the list of its letters. Synonyms then apply to the items."""

    @property
    def label(self) -> str:
        """The setting as transformers 5 spells it."""
        path = self.name or self.paths[0]
        return self.sections[-1] + path if path.startswith(".") else path

    def resolve(self, config: Mapping[str, Any]) -> Any:
        config = scoped(config, self.scope)
        if not any(all(condition.holds(config) for condition in alternative) for alternative in self.only_if):
            return None
        value = next((value for _, value in self.spellings(config)), _ABSENT)
        if self.is_list and isinstance(value, list | str):
            value = [self.synonyms.get(item, item) if isinstance(item, str) else item for item in value]
        if isinstance(value, list):
            value = [item for item in value if item not in self.ignored_items] or _ABSENT
        if value is _ABSENT:
            return self.default
        if isinstance(value, str):
            return self.synonyms.get(value, value)
        return self.if_null if value is None else value

    def section(self, config: Mapping[str, Any]) -> str:
        """The path of the section that is read, or "" if there is none."""
        return next((path for path in self.sections if _follow(config, path) not in (_ABSENT, None, {})), "")

    def spellings(self, config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each of the paths that the config has, with its value. The first is the one that counts."""
        section = self.section(config)
        paths = (section + path if path.startswith(".") else path for path in self.paths)
        return ((path, value) for path in paths if (value := _follow(config, path)) is not _ABSENT)


class Condition(_Frozen):
    lookup: Lookup
    relation: Literal["equals", "below", "contains", "does_not_divide"]
    operand: bool | int | str | None

    def holds(self, config: Mapping[str, Any]) -> bool:
        value = self.lookup.resolve(config)
        match self.relation:
            case "equals":
                return bool(value == self.operand)
            case "below":
                return isinstance(value, int | float) and isinstance(self.operand, int) and value < self.operand
            case "contains":
                return isinstance(value, list) and self.operand in value
            case "does_not_divide":
                return isinstance(value, int) and isinstance(self.operand, int) and bool(self.operand % (value or 1))


class Setting(_Frozen):
    """A lookup that decides the model's arithmetic, and what it found when the artifact was built."""

    name: str
    lookup: Lookup
    value: JsonValue


def check_settings(settings: Iterable[Setting], config: Mapping[str, Any]) -> None:
    """Refuses a config that computes something other than the one that `settings` were read from."""
    for setting in settings:
        if (value := setting.lookup.resolve(config)) != setting.value:
            raise MpkcError(
                f"these weights belong to another model: {setting.name} is {show(value)} in their config.json, but the "
                f"artifact was built with {show(setting.value)}. Run `mpkc build` on these weights."
            )


def scoped(config: Mapping[str, Any], scope: str) -> Mapping[str, Any]:
    """The object at `scope`, or the whole config if it has none."""
    if not scope or (inner := config.get(scope)) is None:
        return config
    if not isinstance(inner, Mapping):
        raise MpkcError(f"config.json: {scope} is {show(inner)}. Make it a JSON object.")
    return inner


def show(value: object, width: int = 80) -> str:
    """A config value for a message: as JSON, on one line, cut short."""
    text = json.dumps(value)
    return text if len(text) <= width else f"{text[:width]}..."


def _follow(config: Mapping[str, Any], path: str) -> Any:
    parent, _, key = path.rpartition(".")
    holder = _follow(config, parent) if "." in path else config
    if holder is _ABSENT or holder is None:
        return _ABSENT
    if isinstance(holder, list) and key.isdigit():
        return holder[int(key)] if int(key) < len(holder) else _ABSENT
    if not isinstance(holder, Mapping):
        raise MpkcError(f"config.json: {parent or 'the top level'} is {show(holder)}. Make it a JSON object.")
    return holder.get(key, _ABSENT)
