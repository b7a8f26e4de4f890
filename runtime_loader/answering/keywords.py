"""The keywords of `Engine.chat` and `Engine.complete`, and the questions that they make."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, TypedDict

from runtime_loader.answering.question import Question
from runtime_loader.errors import UsageError, option
from runtime_loader.markup import Named, ToolChoice
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.text.generation_config import GREEDY, with_options
from runtime_loader.text.template import Message, check_messages

_LISTS: dict[str, tuple[type, str]] = {
    "stop": (str, "strings"),
    "choices": (str, "strings"),
    "stop_token_ids": (Integral, "token ids"),
    "tools": (Mapping, "dicts"),
}


class CompleteKeywords(TypedDict, total=False):
    """None stands for a keyword's default."""

    max_new_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    skip_special_tokens: bool

    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choices: Sequence[str] | None

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None


class ChatKeywords(CompleteKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: str | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None


def question_of(keywords: Mapping[str, Any], known: type[Any]) -> Question:
    """It has neither messages nor a prompt yet. `known` is one of the classes above."""
    if unknown := keywords.keys() - known.__annotations__.keys():
        raise UsageError(f"{option(min(unknown))} is no keyword here. There are {', '.join(known.__annotations__)}.")
    given = {name: value for name, value in keywords.items() if value is not None}
    sampling = with_options(GREEDY, {field.name: given.pop(field.name, None) for field in fields(Sampling)})
    if isinstance(stop := given.get("stop"), str):
        given["stop"] = [stop]
    if hasattr(model := given.get("json_schema"), "model_json_schema"):
        given["json_schema"] = model.model_json_schema()  # type: ignore[union-attr]
    given |= {name: _checked_list(name, given[name]) for name in _LISTS if name in given}
    return Question(
        sampling=sampling,
        tools=list(map(_tool, given.pop("tools", ()))),
        tool_choice=_tool_choice(given.pop("tool_choice", "auto")),
        template_kwargs=_template_variables(given.pop("chat_template_kwargs", {})),
        **given,
    )


def for_template(messages: Any) -> list[Message]:
    """Takes the forms of OpenAI's chat API that most templates don't, as the server does."""
    check_messages(messages)
    return list(map(_message, messages))


def _message(message: Message) -> Message:
    if not isinstance(role := message.get("role"), str):
        raise UsageError(f'The message {reprlib.repr(message)} has no role. Add one, such as "role": "user".')
    content = "" if message.get("content") is None else message["content"]
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    return {**message, "role": "system" if role == "developer" else role, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _checked_list(name: str, value: object) -> list[Any]:
    kind, items = _LISTS[name]
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, kind) for item in value):
        return list(value)
    raise UsageError(f"{option(name)} must be a list of {items}, not {reprlib.repr(value)}.")


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A function's description stands for the tool that wraps it."""
    match tool:
        case {"function": {"name": str(name)}} if name:
            return dict(tool)
        case {"name": str(name)} if name:
            return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    raise UsageError(
        f"{option('tools')} has {reprlib.repr(tool)}, which names no function. "
        'Write {"type": "function", "function": {"name": ..., "parameters": ...}}.'
    )


def _tool_choice(choice: object) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case str(name) | {"function": {"name": str(name)}}:
            return Named(name)
    raise UsageError(f"{option('tool_choice')} must be auto, none, required or a tool's name, not {choice!r}.")


def _template_variables(variables: object) -> Mapping[str, Any]:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise UsageError(f"{option('chat_template_kwargs')} must be a dict of names, not {reprlib.repr(variables)}.")
    if reserved := {"messages", "tools"}.intersection(variables):
        raise UsageError(f"{option('chat_template_kwargs')} may not set {min(reserved)}, which is an argument.")
    return variables
