"""The Jinja environment that chat templates are written for. A template is code from a stranger."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from runtime_loader.text.control_tokens import Marker, first_word


class Compiled(NamedTuple):
    template: Template
    words: frozenset[str]
    """The first word of each literal in the template."""


def compile_template(source: str, marker: Marker) -> Compiled:
    """Compiles a template, after marking the control tokens in its text and its string literals."""
    environment = _chat_environment()
    tree = environment.parse(source)
    calls: Iterable[Any] = tree.find_all((nodes.Call, nodes.Filter, nodes.Test))
    # A lone "<" that is compared or searched for opens no token, and a mark would keep it from matching.
    searches = [
        *(compare.expr for compare in tree.find_all(nodes.Compare)),
        *(operand.expr for operand in tree.find_all(nodes.Operand)),
        *(argument for call in calls for argument in call.args),
    ]
    sought, words = set(map(id, searches)), set()
    for node in tree.find_all((nodes.Const, nodes.TemplateData)):
        attribute = "value" if isinstance(node, nodes.Const) else "data"
        if isinstance(text := getattr(node, attribute), str):
            words.add(first_word(text))
            setattr(node, attribute, marker.tokens(text if id(node) in sought else marker.openings(text)))
    return Compiled(environment.from_string(tree), frozenset(words))


def _chat_environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictMaker(), namespace=_PublicNamespace
    )
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would let a template change its caller's messages."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(Namespace):
    """Python's own protocols look up names with underscores, so a template may not define them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, and models are not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
