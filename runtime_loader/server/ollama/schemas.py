"""Ollama's reading of a JSON schema, in which an object has only the properties that it lists."""

from collections.abc import Iterator

from runtime_loader.server.errors import Json

_OPENING = {"additionalProperties", "patternProperties", "minProperties"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}


def close_objects(schema: Json) -> None:
    """Ollama's users pass pydantic's schemas, which allow more keys, and a small model invents those without end.

    A schema that builds an object from several parts stays as it is: each part would forbid the keys of the others.
    """
    parts = list(_parts(schema))
    if any(map(_joins_parts, parts)):
        return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if listed and isinstance(listed, dict) and isinstance(required, list) and not _OPENING & part.keys():
            part["additionalProperties"] = not all(isinstance(key, str) and key in listed for key in required)


def _joins_parts(schema: Json) -> bool:
    is_conjunction = isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1
    combining = len(_COMBINING & schema.keys())
    return is_conjunction or combining + bool({"properties", "required"} & schema.keys()) > 1


def _parts(schema: object) -> Iterator[Json]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            yield from _parts(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))
