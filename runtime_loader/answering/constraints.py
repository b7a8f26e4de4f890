"""Checks what a question demands of its answer. None of it needs the weights."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from runtime_loader.answering.question import Question, Refusal, blaming
from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.errors import UsageError, option
from runtime_loader.markup import Named
from runtime_loader.scheduling.sampling import MAX_BIASES
from runtime_loader.scheduling.worker import optional_count
from runtime_loader.text import StopStrings
from runtime_loader.text.grammar import choice_rule, json_rule, regex_rule
from runtime_loader.text.prompts import MAX_STOP_TOKENS, check_token_ids

_CONTENT_FIELDS = ("json_schema", "regex", "choices")
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$schema")
_KEYWORD = re.compile(
    r"\$\w+|definitions|type|enum|const|not|if|format|pattern|required|properties|items|contains|propertyNames"
    r"|\w+(Of|Properties|Items)|(min|max)(imum|Length|Contains)|(exclusive|dependen|content[A-Z])\w*"
)
"""JSON Schema's keywords, apart from the annotations."""


def content_rule(question: Question) -> str | None:
    """The grammar's expression for the answer's content, if that is constrained."""
    if len(given := _content_fields(question)) > 1:
        raise Refusal(f"{option(given[0])} and {option(given[1])} contradict each other. Drop one of them.", given[1])
    if question.json_schema is not None:
        with blaming("json_schema"):
            rule = json_rule(question.json_schema)
            _require_a_keyword(question.json_schema)
            return rule
    if question.regex is not None:
        with blaming("regex"):
            return regex_rule(question.regex)
    if question.choices is not None:
        with blaming("choices"):
            return choice_rule(question.choices)
    return None


def content_field(question: Question) -> str:
    """The field that constrains the content, of a question that has one."""
    return _content_fields(question)[0]


def check_tool_choice(question: Question) -> None:
    choice = question.tool_choice
    if choice not in ("auto", "none") and not question.tools:
        raise Refusal(f"{option('tool_choice')} demands a call, and there are no tools. Give some.", "tool_choice")
    if isinstance(choice, Named) and all(tool["function"]["name"] != choice.name for tool in question.tools):
        raise Refusal(f"{option('tool_choice')} names {choice.name!r}, which is not among the tools.", "tool_choice")


def check_limits(question: Question, model: ModelInfo) -> None:
    """The engine checks these too, but can't say which field is to blame."""
    with blaming("stop"):
        StopStrings(question.stop)
    with blaming("stop_token_ids"):
        check_token_ids(model, "stop_token_ids", question.stop_token_ids, MAX_STOP_TOKENS)
    with blaming("sampling"):
        check_token_ids(model, "logit_bias", question.sampling.logit_bias, MAX_BIASES)
    with blaming("max_new_tokens"):
        most = optional_count("max_new_tokens", question.max_new_tokens)
    with blaming("min_tokens"):
        least = optional_count("min_tokens", question.min_tokens, least=0) or 0
    if most is not None and least > most:
        raise Refusal(f"{option('min_tokens')} is {least}, which is more than the answer may have.", "min_tokens")


def _require_a_keyword(schema: Mapping[str, Any]) -> None:
    """Unknown keys mean nothing in a schema, so a sample answer or a request's wrapper would allow any JSON."""
    keys = [key for key in schema if key not in _ANNOTATIONS]
    if keys and not any(map(_KEYWORD.fullmatch, map(str, keys))):
        raise UsageError(
            f"The schema has no keyword such as `type`, only {reprlib.repr(keys)}, so it would allow any JSON. "
            "Give the schema itself, not a sample answer or an object around it."
        )


def _content_fields(question: Question) -> list[str]:
    return [name for name in _CONTENT_FIELDS if getattr(question, name) is not None]
