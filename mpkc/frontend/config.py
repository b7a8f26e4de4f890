"""Reads config.json, checks each value, and records the lookups for the manifest."""

from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import JsonValue

from runtime_loader.artifact.settings import Lookup, Setting, scoped, show
from runtime_loader.errors import MpkcError

LARGEST_NUMBER = 1e18
"""The product of two such numbers is still finite in FP32."""


def key(name: str, default: JsonValue = None, *, if_null: JsonValue = None) -> Lookup:
    return Lookup(paths=(name,), default=default, if_null=if_null)


class ConfigReader:
    """Reads and records settings. A default may come from earlier values: `check_settings` compares those first."""

    def __init__(self, config: Mapping[str, Any], tensors: Container[str] = ()) -> None:
        self.tensors = tensors
        """The names in the checkpoint, if the build has one."""
        self._config = config
        self._settings: list[Setting] = []

    @property
    def fields(self) -> Mapping[str, Any]:
        return self._config

    @property
    def settings(self) -> tuple[Setting, ...]:
        return tuple(self._settings)

    @property
    def unrecorded(self) -> "ConfigReader":
        """A reader for values in which another checkpoint may differ and still compute the same."""
        return ConfigReader(self._config)

    @contextmanager
    def within(self, scope: str, settled: Mapping[str, JsonValue]) -> Iterator["ConfigReader"]:
        """A reader of the object at `scope`. Its settings become this one's, and its errors name the whole path.

        The caller has decided the `settled` keys, and recorded whatever it decided them by.
        """
        fields = scoped(self._config, scope)
        inner, path = ConfigReader({**fields, **settled}, self.tensors), "" if fields is self._config else f"{scope}."
        try:
            yield inner
        except MpkcError as error:
            raise type(error)(error.message.replace("config.json: ", f"config.json: {path}", 1)) from None
        self._settings += (
            Setting(name=path + each.name, lookup=each.lookup.model_copy(update={"scope": scope}), value=each.value)
            for each in inner.settings
            if each.name not in settled
        )

    def is_null(self, lookup: Lookup) -> bool:
        return lookup.resolve(self._config) is None

    def size(self, lookup: Lookup, limit: int | None = None) -> int:
        return self.integer(lookup, minimum=1, limit=limit)

    def optional_size(self, lookup: Lookup) -> int | None:
        if not self.is_null(lookup):
            return self.size(lookup)
        self._record(lookup, None)
        return None

    def integer(self, lookup: Lookup, *, minimum: int, limit: int | None = None) -> int:
        value = lookup.resolve(self._config)
        if type(value) is not int or not minimum <= value <= (limit or LARGEST_NUMBER):
            bounds = f"from {minimum} to the limit of {limit}" if limit else f"from {minimum} to {LARGEST_NUMBER:g}"
            raise _invalid(lookup, value, f"an integer {bounds}")
        self._record(lookup, value)
        return value

    def number(self, lookup: Lookup, *, minimum: float) -> float:
        value = lookup.resolve(self._config)
        if type(value) not in (int, float) or not minimum <= value <= LARGEST_NUMBER:
            raise _invalid(lookup, value, f"a number from {minimum:g} to {LARGEST_NUMBER:g}")
        self._record(lookup, value)
        return float(value)

    def optional_number(self, lookup: Lookup, *, minimum: float) -> float | None:
        if not self.is_null(lookup):
            return self.number(lookup, minimum=minimum)
        self._record(lookup, None)
        return None

    def numbers(self, lookup: Lookup, count: int, *, minimum: float) -> list[float]:
        values = lookup.resolve(self._config)
        fits = isinstance(values, list) and len(values) == count
        if not fits or not all(type(value) in (int, float) and minimum <= value <= LARGEST_NUMBER for value in values):
            raise _invalid(lookup, values, f"a list of {count} numbers from {minimum:g} to {LARGEST_NUMBER:g}")
        self._record(lookup, values)
        return list(map(float, values))

    def integers(self, lookup: Lookup, *, minimum: int, limit: int) -> list[int]:
        values = lookup.resolve(self._config)
        if not isinstance(values, list) or not all(
            type(value) is int and minimum <= value <= limit for value in values
        ):
            raise _invalid(lookup, values, f"a list of integers from {minimum} to {limit}")
        self._record(lookup, values)
        return values

    def is_set(self, lookup: Lookup) -> bool:
        self._record(lookup, value := lookup.resolve(self._config))
        return value is not None

    def flag(self, lookup: Lookup) -> bool:
        value = lookup.resolve(self._config)
        if not isinstance(value, bool):
            raise _invalid(lookup, value, "true or false")
        self._record(lookup, value)
        return value

    def choice(self, lookup: Lookup, supported: Collection[str]) -> str:
        value = lookup.resolve(self._config)
        if not isinstance(value, str) or value not in supported:
            raise _unsupported(lookup, value, f"one of {', '.join(sorted([*supported, *lookup.synonyms]))}")
        self._record(lookup, value)
        return value

    def choices(self, lookup: Lookup, supported: Collection[str], count: int | None = None) -> list[str]:
        """A list such as `layer_types`. A string stands for its letters, which the lookup's synonyms spell out."""
        lookup = lookup.model_copy(update={"is_list": True})
        values = lookup.resolve(self._config)
        if not isinstance(values, list) or count not in (None, len(values)):
            raise _invalid(lookup, values, f"a list of {count} names" if count else "a list of names")
        for value in values:
            if not isinstance(value, str) or value not in supported:
                raise MpkcError(
                    f"config.json: {lookup.label} has {show(value)}, which is not supported. "
                    f"Use a model with only {', '.join(sorted(supported))}."
                )
        self._record(lookup, values)
        return values

    def expect_default(self, lookup: Lookup, supported: str) -> None:
        """Refuses a feature that is not built. `supported` says what is."""
        value = lookup.resolve(self._config)
        if value != lookup.default:
            raise _unsupported(lookup, value, supported)
        self._record(lookup, value)

    def _record(self, lookup: Lookup, value: JsonValue) -> None:
        self._settings.append(Setting(name=lookup.label, lookup=lookup, value=value))


def _invalid(lookup: Lookup, value: object, requirement: str) -> MpkcError:
    return MpkcError(f"config.json: {lookup.label} is {_describe(value)}. It must be {requirement}.")


def _unsupported(lookup: Lookup, value: object, supported: str) -> MpkcError:
    return MpkcError(
        f"config.json: {lookup.label} is {_describe(value)}, which is not supported. Use a model with {supported}."
    )


def _describe(value: object) -> str:
    return "null or missing" if value is None else show(value)
