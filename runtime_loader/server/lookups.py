"""Requests whose bodies need no generation, and vLLM's two for the tokenizer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from runtime_loader.answering import Question
from runtime_loader.server.errors import Json, invalid, unsupported
from runtime_loader.server.job import Job
from runtime_loader.server.messages import Message, Tool
from runtime_loader.server.model import ServedModel
from runtime_loader.server.parameters import TemplateParameters
from runtime_loader.server.protocol import Body, Format, require_at_most
from runtime_loader.server.wire import Encoded


class Lookup(Body):
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {"stream": [False]}

    def reply(self, model: ServedModel) -> Json:
        raise NotImplementedError


class LookupFormat(Format[Lookup]):
    """A lookup has no answers and no stream."""

    id_prefix = "lookup-"

    def __init__(self, job: Job, model: ServedModel, body: Lookup) -> None:
        super().__init__(job, model, body)
        self._reply = Encoded(body.reply(model))

    def whole(self) -> Encoded:
        return self._reply


class TokenizeParameters(Lookup, TemplateParameters):
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def reply(self, model: ServedModel) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either it or `messages`")
        if self.messages and self.add_special_tokens:
            raise unsupported("add_special_tokens", "The chat template adds a conversation's special tokens.")
        question = Question(
            prompt=self.prompt,
            messages=[message.for_template() for message in self.messages] if self.messages else None,
            tools=[tool.model_dump() for tool in self.tools],
            **self.template_options,
        )
        tokens = model.tokenize(question, self.add_special_tokens is not False)
        return {
            "count": len(tokens),
            "max_model_len": model.info.max_seq_len,
            "tokens": tokens,
            "token_strs": list(map(model.token_text, tokens)) if self.return_token_strs else None,
        }


class DetokenizeParameters(Lookup):
    takes_token_ids = True

    tokens: list[int] = Field(fail_fast=True)

    def reply(self, model: ServedModel) -> Json:
        require_at_most(model.max_counted, len(self.tokens), "tokens")
        if not all(0 <= token < model.info.vocab_size for token in self.tokens):
            raise invalid("tokens", f"the model's token ids are from 0 to {model.info.vocab_size - 1}")
        return {"prompt": model.decode(self.tokens, skip_special_tokens=False)}
