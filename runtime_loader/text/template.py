"""Finds a checkpoint's chat template and renders conversations with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.text.control_tokens import ChatText, Marker, first_word, without_marks
from runtime_loader.text.files import (
    CHAT_TEMPLATE,
    PROCESSOR_FILES,
    TEMPLATE_SUFFIX,
    TOKENIZER_CONFIG,
    additional_templates,
)
from runtime_loader.text.media import media_refusal
from runtime_loader.text.prompts import PromptTooLong

if TYPE_CHECKING:
    from runtime_loader.text.sandbox import Compiled

Message = Mapping[str, Any]

_CHARACTERS_PER_TOKEN = 256
"""The longest tokens of published vocabularies, which are runs of one character, have about half as many."""
_SPARE_CHARACTERS = 4 << 20
"""Room for text that a tokenizer drops, such as white space beside a special token."""
_END_FLAG = "THE_FINAL_MESSAGE_ENDS_HERE"


class TemplateError(MpkcError):
    """`reason` names no file and no flag, so a server may tell it to a client."""

    reason: str

    @classmethod
    def of(cls, where: str, reason: str, cure: str = "Correct the template") -> Self:
        bypass = "send the prompt without the template (--raw, or `complete` in Python)"
        error = cls(f"The chat template, {where}, {reason}. {cure}, or {bypass}.")
        error.reason = reason
        return error


class NoTemplate(MpkcError):
    @classmethod
    def new(cls) -> Self:
        return cls(
            "The model has no chat template. Send a raw prompt (`complete` in Python), give a command "
            "--chat-template FILE, or use an instruction-tuned model."
        )


@dataclass(frozen=True)
class ChatTemplate:
    """A template is compiled on first use, so that a broken one doesn't stand in the way of raw prompts."""

    variants: Mapping[str, str]
    special_tokens: Mapping[str, str]
    where: str
    marker: Marker = field(default_factory=lambda: Marker(()))
    max_tokens: int | None = None
    own_variables: Mapping[str, Any] = field(default_factory=dict)
    """The operator's defaults. They count as part of the template, so they may spell special tokens."""
    _compiled: "dict[str, Compiled]" = field(default_factory=dict, init=False)

    def render(self, messages: Sequence[Message], /, **variables: Any) -> ChatText:
        check_messages(messages)
        if refusal := next(filter(None, map(media_refusal, messages)), None):
            raise UsageError(f"A message {refusal}.")
        own = self._marked({**self.special_tokens, **self.own_variables})
        variables = {"tools": None, "documents": None, "add_generation_prompt": True} | own | variables
        template, words = self._compile(has_tools=variables["tools"] is not None)
        try:
            marked = self._join(template.generate(variables, messages=list(map(self._prepare, messages))))
        except PromptTooLong:
            raise
        except Exception as error:  # A template's expressions can raise anything.
            reason = f"failed on these messages: {without_marks(str(error))}"
            raise TemplateError.of(self.where, reason, "Change the messages") from error
        return ChatText.from_marked(marked, words | {first_word(str(message.get("role"))) for message in messages})

    def render_unfinished(self, messages: Sequence[Message], /, **variables: Any) -> ChatText:
        """The conversation up to the end of its last message's text, as in transformers' `continue_final_message`."""
        check_messages(messages)
        final, text = _with_end_flag(messages[-1])
        chat = self.render([*messages[:-1], final], **variables | {"add_generation_prompt": False})
        before, flag, after = chat.rpartition(_END_FLAG)
        if not flag or text.strip() not in chat:
            reason = "drops or changes the final message, so that it can't be continued"
            raise TemplateError.of(self.where, reason, "Change the messages")
        # A template that trims the space behind the flag would have trimmed the message's own.
        unfinished = ChatText(before if after.startswith(" ") else before.rstrip())
        unfinished.marks = [mark for mark in chat.marks if mark < len(unfinished)]
        return unfinished

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._marked, value))
        return self.marker.tokens(value) if isinstance(value, str) else value

    def _prepare(self, message: Message) -> Message:
        # Templates test for an absent key, where clients of chat APIs send None.
        prepared = {key: value for key, value in message.items() if value is not None}
        if "reasoning_content" in prepared:
            prepared = {"thinking": prepared["reasoning_content"]} | prepared  # transformers gives it both names.
        if isinstance(role := prepared.get("role"), str) and role.isalnum():
            prepared["role"] = self.marker.tokens(role)  # Some vocabularies have a special token for each role's name.
        if role == "assistant" and isinstance(prepared.get("content"), str):
            prepared["content"] = self.marker.tags(prepared["content"])
        return prepared

    def _join(self, parts: Iterable[str]) -> str:
        """Joins the output up to a limit: a template that repeats a variable for each message multiplies its input."""
        joined, length = [], 0
        for part in parts:
            joined.append(part)
            length += len(part)
            if self.max_tokens is not None and length > _SPARE_CHARACTERS + _CHARACTERS_PER_TOKEN * self.max_tokens:
                raise PromptTooLong.of(None, self.max_tokens)
        return "".join(joined)

    def _compile(self, has_tools: bool) -> "Compiled":
        import jinja2

        from runtime_loader.text.sandbox import compile_template

        name = "tool_use" if has_tools and "tool_use" in self.variants else "default"
        if name not in self.variants:
            raise TemplateError.of(self.where, f"has the variants {list(self.variants)} but no 'default'")
        if name not in self._compiled:
            try:
                self._compiled[name] = compile_template(self.variants[name], self.marker)
            except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
                variant = "" if name == "default" else f" in its variant {name!r}"
                raise TemplateError.of(self.where, f"is not valid Jinja{variant}: {error}") from error
        return self._compiled[name]


def check_messages(messages: object) -> None:
    if not (isinstance(messages, Sequence) and messages and all(isinstance(x, Mapping) for x in messages)):
        raise UsageError("A chat needs a list of one or more messages, each with a role and content.")


def _with_end_flag(message: Message) -> tuple[Message, str]:
    """The message with a flag and a space behind its last text, and that text."""
    match message.get("content"):
        case str(text):
            return {**message, "content": f"{text}{_END_FLAG} "}, text
        case [*parts, {"text": str(text)} as last]:
            return {**message, "content": [*parts, {**last, "text": f"{text}{_END_FLAG} "}]}, text
    raise UsageError("The final message has no text to continue. Give it content.")


def find_chat_template(
    checkpoint: Checkpoint, tokenizer_config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> ChatTemplate | None:
    """Templates in files of their own replace all those in the tokenizer's config, as in transformers.

    A multimodal checkpoint may give one only to its processor, which counts if the tokenizer has none.
    """
    describe = checkpoint.source.describe_file
    names = {"default": CHAT_TEMPLATE} | {
        name.rpartition("/")[2].removesuffix(TEMPLATE_SUFFIX): name for name in additional_templates(checkpoint)
    }
    files = {variant: data for variant, name in names.items() if (data := checkpoint.read_bytes(name)) is not None}
    if files:
        where = describe(names[next(iter(files))])
        variants = {variant: _decode(data, describe(names[variant])) for variant, data in files.items() if data}
    else:
        for name in (TOKENIZER_CONFIG, *PROCESSOR_FILES):
            config = tokenizer_config if name == TOKENIZER_CONFIG else checkpoint.read_json(name) or {}
            if variants := _variants(config.get("chat_template"), where := describe(name)):
                break
    return ChatTemplate(variants, special_tokens, where) if variants else None


def _decode(data: bytes, where: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MpkcError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error


def _variants(stored: object, where: str) -> dict[str, str]:
    match stored:
        case None | "":
            return {}
        case str():
            return {"default": stored}
        case list() if all(isinstance(entry, dict) for entry in stored):
            return _variants({entry.get("name"): entry.get("template") for entry in stored}, where)
        case dict() if all(isinstance(source, str) for source in stored.values()):
            return stored
    raise MpkcError(f"chat_template in {where} is neither text nor a list of named templates. Correct or remove it.")
