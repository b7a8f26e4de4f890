"""Turns a tool's schema into the rules for its arguments, as a format spells them.

llguidance knows only JSON. So the plain part of a schema is spelled here in the format's own way, and whatever lies
beyond it is demanded as JSON, which the parser reads in every format.
"""

import re
from typing import Any

from runtime_loader.errors import UsageError
from runtime_loader.markup.formats import JSON, PYTHON, Bracketed, Envelope, Tagged
from runtime_loader.markup.lark import SPACE, Lark, either
from runtime_loader.markup.parts import Json
from runtime_loader.markup.schemas import ANY, Branch, Schema
from runtime_loader.markup.values import BARE_KEY, CONSTANTS, to_json
from runtime_loader.text.grammar import json_rule, literal

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_CONTAINERS = ("array", "object")
_COMMA = '"," " "?'


class ArgumentRules:
    def __init__(self, lark: Lark, name: str, parameters: Json) -> None:
        self._lark, self._name, self._schema = lark, name, Schema(parameters)
        self._values: dict[int, tuple[Any, str]] = {}
        """Each schema's rule, by the schema's identity, which ends the recursion of one that refers to itself."""

    def envelope(self, syntax: Envelope, has_id: bool) -> str:
        members = {syntax.name_key: {"const": self._name}, syntax.arguments_key: self._as_object()}
        optional = {"id": {"type": "string", "pattern": "^[A-Za-z0-9]{9}$"}} if has_id else {}
        closed = {"type": "object", "additionalProperties": False}
        return self._json(closed | {"properties": members | optional, "required": list(members)})

    def bracketed(self, syntax: Bracketed) -> str:
        if syntax == JSON:
            return self._json(self._as_object())
        return either(self._object(syntax, branch.schema) for branch in self._objects())

    def tagged(self, syntax: Tagged) -> str:
        words = self._lark.words

        def member(key: str | None, schema: Any) -> str:
            if key is not None and syntax.before_value[0] in key:
                raise self._refusal(f"has the argument {key!r}, whose name this model's format can't write")
            opening = f"{words([syntax.before_key])} {literal(key) if key is not None else _FREE_KEY}"
            return f"{opening} {words(syntax.before_value)} {self._plain_text(syntax, schema)} {SPACE}"

        alternatives = []
        for branch in self._objects():
            members = [(member(key, schema), need) for key, schema, need in self._members(branch.schema, False)]
            alternatives.append(self._lark.rule(" ".join(f"({rule}){need}" for rule, need in members) or '""'))
        return either(alternatives)

    def _as_object(self) -> Json:
        if self._schema.root.get("type", "object") != "object":
            raise self._refusal("has parameters that are not of type object")
        return {"type": "object", **self._schema.root}

    def _objects(self) -> list[Branch]:
        branches = [branch for branch in self._schema.branches(self._schema.root) if branch.type in ("object", None)]
        if not branches:
            raise self._refusal("has parameters that are not of type object")
        if not all(branch.is_plain and "const" not in branch.schema for branch in branches):
            raise self._refusal("constrains its arguments jointly, and this model's format writes each by itself")
        return branches

    def _members(self, schema: Json, sorts_keys: bool) -> list[tuple[str | None, Any, str]]:
        """Each key, its schema, and Lark's mark of how often it comes. Only an object with no keys takes free ones."""
        others, declared = schema.get("additionalProperties", ANY), schema.get("properties", {})
        required = schema.get("required", [])
        if not (isinstance(declared, dict) and isinstance(required, list) and all(type(k) is str for k in required)):
            raise self._refusal("has `properties` that are no object, or `required` that is no list of names")
        schemas = declared | {key: others for key in required if key not in declared}
        if "properties" not in schema and not schemas and others is not False:
            return [(None, others, "*")]
        keys = sorted(schemas, key=str.lower) if sorts_keys else schemas
        return [
            (key, schemas[key], "" if key in required else "?")
            for key in keys
            if key in required or schemas[key] is not False
        ]

    def _branches(self, schema: Any) -> list[Branch]:
        if branches := self._schema.branches(schema):
            return branches
        raise self._refusal("has an argument that no value satisfies")

    def _plain_text(self, syntax: Tagged, schema: Any) -> str:
        """A value, its padding, and the closing tag."""
        lark, branches = self._lark, self._branches(schema)
        padding = literal(syntax.padding) if syntax.padding else ""
        strings = [branch for branch in branches if branch.is_free_text]
        others = [branch for branch in branches if not branch.is_free_text]
        # Free text covers the spelling of every scalar, and the lexer could not tell the two apart in time.
        if any(branch.schema.keys().isdisjoint({"minLength", "maxLength"}) for branch in strings):
            others = [branch for branch in others if branch.type in _CONTAINERS]
        no_bracket = r" & ~/\s*[\[{](?s:.*)/" if any(branch.type in _CONTAINERS for branch in others) else ""
        shapes = [self._length("(?s:.)", branch.schema) + no_bracket for branch in strings]
        alternatives = [lark.text_before(syntax.after_value, shape=each, padding=syntax.padding) for each in shapes]
        for branch in others:
            spelling = literal(branch.schema["const"]) if branch.is_raw_string else self._scalar_or_json(branch)
            alternatives.append(f"{spelling} {padding} {lark.words([syntax.after_value])}")
        return f"{padding} {either(alternatives)}"

    def _object(self, syntax: Bracketed, schema: Json) -> str:
        lark, first, later = self._lark, '""', '""'
        for key, value_schema, need in reversed(self._members(schema, syntax.sorts_keys)):
            is_bare = key and BARE_KEY.fullmatch(key) and key == key.strip()
            spelling = _FREE_KEY if key is None else literal(key if is_bare else to_json(key))
            member = lark.rule(f"{spelling} {literal(syntax.assignment)} {self._value(syntax, value_schema)}")
            again = lark.rule(f"({_COMMA} {member}){need} {later}")
            first = lark.rule(f"{member} {again if need == '*' else later}" + (f" | {first}" if need else ""))
            later = again
        return f"{literal(syntax.opening)} {first} {literal(syntax.closing)}"

    def _value(self, syntax: Bracketed, schema: Any) -> str:
        if id(schema) not in self._values:
            self._values[id(schema)] = (schema, name := self._lark.declare())
            self._lark.define(name, either(self._spelling(syntax, branch) for branch in self._branches(schema)))
        return self._values[id(schema)][1]

    def _spelling(self, syntax: Bracketed, branch: Branch) -> str:
        schema = branch.schema
        if branch.is_raw_string:
            return self._string(syntax, schema)
        if not branch.is_plain or "const" in schema:
            return self._scalar_or_json(branch)
        if branch.type == "object" and syntax != PYTHON:
            return self._object(syntax, schema)
        if branch.type != "array":
            return self._scalar_or_json(branch)
        least, most = self._bounds(schema, "Items")
        if most == 0 or schema.get("items") is False:
            return self._json(schema)
        item = self._value(syntax, schema.get("items", ANY))
        more = f"({_COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}" if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, syntax: Bracketed, schema: Json) -> str:
        lark, text = self._lark, schema.get("const")
        if (quote := syntax.raw_quote) is None:
            if text is None:
                plain = self._length(r"(?:[^'\\\n]|\\['\\nrt])", schema).strip("/")
                return either([self._json(schema), f"/'{plain}'/"])
            spellings = [to_json(text)] if re.search(r"['\\]", text) else [to_json(text), f"'{text}'"]
            return either(map(literal, spellings))
        if text is None:
            return f"{lark.words([quote])} {lark.text_before(quote, shape=self._length('(?s:.)', schema))}"
        return (
            literal(to_json(text)) if quote in text else f"{lark.words([quote])} {literal(text)} {lark.words([quote])}"
        )

    def _scalar_or_json(self, branch: Branch) -> str:
        if branch.is_plain and branch.type in ("boolean", "null"):  # Templates also write these as Python does.
            values = [value for value in (True, False, None) if branch.may_be(value)]
            return either(literal(word) for word, meaning in CONSTANTS.items() if meaning in map(to_json, values))
        return self._json(branch.schema)

    def _json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            raise self._refusal(f"has {to_json(schema)[:40]} in place of a schema")
        return self._lark.rule(json_rule(self._schema.within(schema)))

    def _length(self, character: str, schema: Json) -> str:
        least, most = self._bounds(schema, "Length")
        return f"/{character}{{{least},{'' if most is None else most}}}/"

    def _bounds(self, schema: Json, unit: str) -> tuple[int, int | None]:
        least, most = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
        if type(least) is not int or least < 0 or not (most is None or (type(most) is int and most >= least)):
            raise self._refusal(f"has a min{unit} and max{unit} that no value satisfies")
        return least, most

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"The schema of the tool {self._name!r} can't be honoured: it {reason}.")
