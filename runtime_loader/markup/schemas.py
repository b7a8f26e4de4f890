"""What a tool's JSON schema says of values that a format writes as plain text, which has no types of its own."""

from dataclasses import dataclass
from operator import ge, gt, le, lt
from typing import Any
from urllib.parse import unquote

from runtime_loader.markup.cursor import Mismatch
from runtime_loader.markup.parts import Json
from runtime_loader.markup.values import parse_value

ANY: Json = {}

_TYPES = {str: "string", bool: "boolean", type(None): "null", int: "number", float: "number", list: "array"}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_BEYOND_PLAIN = {
    "string": {"pattern", "format"},
    "array": {"prefixItems", "additionalItems", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {
        *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
}
_CONSTRAINING = {
    *("type", "enum", "const", "minLength", "maxLength", "items", "minItems", "maxItems", "properties", "required"),
    *("additionalProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}.union(_COMBINING, *_BEYOND_PLAIN.values())
_LIMITS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_MAX_VISITS = 1000
"""References can form a loop, or a tree of exponential size. What lies past this limit is left to llguidance."""


@dataclass(frozen=True)
class Branch:
    """One of the alternatives that a schema allows."""

    type: str | None
    schema: Any
    is_plain: bool = False
    """Whether our grammars can hold a format's own spelling to it. Any other value is demanded as JSON."""

    @property
    def is_raw_string(self) -> bool:
        return self.type == "string" and self.is_plain

    @property
    def is_free_text(self) -> bool:
        return self.is_raw_string and "const" not in self.schema

    def may_be(self, value: Any) -> bool:
        """Checks a constant and a number. Of other values it checks only the type."""
        if self.type not in (type_of(value), None):
            return False
        schema = _mapping(self.schema)
        if "const" in schema or self.type != "number":
            return bool(schema.get("const", value) == value)
        limits = [(holds, schema.get(name)) for name, holds in _LIMITS.items()]
        is_within = all(holds(value, limit) for holds, limit in limits if isinstance(limit, int | float))
        return is_within and (schema.get("type") != "integer" or value % 1 == 0)


@dataclass(frozen=True)
class Schema:
    """A tool's `parameters`. A client wrote them, so nothing in them is trusted to be well formed."""

    root: Any

    def branches(self, schema: Any) -> list[Branch]:
        found, waiting = list[Branch](), [schema]
        for _ in range(_MAX_VISITS):
            if not waiting:
                return found
            if (parts := self._alternatives(next_schema := waiting.pop())) is None:
                found += _by_type(next_schema)
            else:
                waiting += reversed(parts)
        return [Branch(None, schema)]

    def argument(self, key: str) -> list[Branch]:
        objects = [branch.schema for branch in self.branches(self.root) if isinstance(branch.schema, dict)]
        declared = [each["properties"][key] for each in objects if key in _mapping(each.get("properties"))]
        others = [_mapping(each.get("additionalProperties")) for each in objects]
        return [branch for schema in declared or others or [ANY] for branch in self.branches(schema)]

    def within(self, schema: Json) -> Json:
        """A schema that holds parts of the root, made to stand alone: its references still lead into the root."""
        moved: Json = _moved(schema)
        return schema if moved == schema else moved | {"$defs": {"root": _moved(self.root)}}

    def _alternatives(self, schema: Any) -> list[Any] | None:
        if schema is False:
            return []
        match {key: value for key, value in _mapping(schema).items() if key in _CONSTRAINING}:
            case {"anyOf": [*parts], **rest} if not rest:
                return parts
            case {"allOf": [part], **rest} if not rest:
                return [part]
            case {"$ref": str(pointer), **rest} if not rest and (target := self._follow(pointer)) is not None:
                return [target]
        return None

    def _follow(self, pointer: str) -> Any:
        origin, *steps = unquote(pointer).split("/")
        target = self.root if origin == "#" else None
        for step in steps:
            target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target


def typed(text: str, branches: list[Branch]) -> Any:
    """The value that plain text stands for. Text that fits no other type of the schema is a string."""
    if any(branch.is_raw_string and branch.schema.get("const") == text for branch in branches):
        return text
    types = {branch.type for branch in branches}
    if "boolean" in types and not types & {"number", "string"} and text.strip() in ("0", "1"):
        return text.strip() == "1"
    try:
        value = parse_value(text)
    except Mismatch:
        return text
    if isinstance(value, str):
        is_quoted = any(branch.type in ("string", None) and not branch.is_plain for branch in branches)
        return value if is_quoted else text
    if any(branch.is_free_text for branch in branches):
        return value if any(branch.may_be(value) for branch in branches) else text
    return value if types & {type_of(value), None} else text


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object")


def _by_type(schema: Any) -> list[Branch]:
    schema = ANY if schema is True else schema
    if not isinstance(schema, dict):
        return [Branch(None, schema)]
    declared = schema.get("type", [*dict.fromkeys(_TYPES.values()), "object"])
    names = declared if isinstance(declared, list) else [declared]
    if not all(isinstance(name, str) for name in names):
        return [Branch(None, schema)]
    if schema.get("nullable") is True and "null" not in names:  # So transformers and OpenAPI mark optional values.
        return [*_by_type(schema | {"nullable": False}), Branch("null", {"type": "null"}, True)]
    types = {name: "number" if name == "integer" else name for name in names}
    keywords = (schema.keys() & _CONSTRAINING) - {"type"}
    if keywords in ({"const"}, {"enum"}):
        values = [schema["const"]] if "const" in schema else schema["enum"]
        if isinstance(values, list):
            allowed = [value for value in values if type_of(value) in types.values()]
            return [Branch(type_of(value), {"const": value}, True) for value in allowed]
    if keywords & {*_COMBINING, "const", "enum"}:
        return [Branch(types[names[0]] if len(names) == 1 else None, schema)]
    return [
        Branch(kind, schema | {"type": name}, not keywords & _BEYOND_PLAIN.get(name, set()))
        for name, kind in types.items()
    ]


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else ANY


def _moved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item) for key, item in value.items()}
    if isinstance(pointer := value.get("$ref"), str) and pointer.partition("/")[0] == "#":
        moved["$ref"] = f"#/$defs/root{pointer[1:]}"
    return moved
