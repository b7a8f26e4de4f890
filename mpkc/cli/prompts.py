"""From what a user writes to a prompt's tokens, for `run` and `chat`. None of it needs the weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import UsageError
from runtime_loader.text import Tokenizer
from runtime_loader.text.files import TOKENIZER
from runtime_loader.text.prompts import PromptTooLong
from runtime_loader.text.template import Message
from runtime_loader.weights.sources import RANDOM, find_text

logger = logging.getLogger("mpkc")


class PromptEncoder(NamedTuple):
    encode: Callable[[str], list[int]]
    tokenizer: Tokenizer | None
    """None if the artifact has no tokenizer and runs on random weights."""
    is_raw: bool


@dataclass
class PromptBuilder:
    out: str
    weights: str | None
    system: str | None
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    allow_special_tokens: bool

    @cached_property
    def artifact(self) -> Artifact:
        artifact = open_artifact(self.out)
        artifact.require("generate")
        return artifact

    @property
    def model(self) -> ModelInfo:
        assert self.artifact.manifest.model is not None, "only a model can generate"
        return self.artifact.manifest.model

    @cached_property
    def text_files(self) -> Checkpoint:
        return find_text(self.artifact, self.weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_checkpoint(self.text_files).with_template_variables(self.chat_template_kwargs)
        tokenizer = tokenizer.for_prompts(self.model.max_seq_len, self.allow_special_tokens)
        return tokenizer if self.chat_template is None else tokenizer.with_chat_template(self.chat_template)

    def encode_chat(self, turns: list[Message]) -> list[int]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return self.tokenizer.encode_chat([*opening, *turns])

    def for_single_prompts(self, raw: bool) -> PromptEncoder:
        """A prompt is a user's message, unless `raw` or there is no template."""
        if raw:
            self._refuse_chat_flags("--raw leaves it out. Drop one of them.")
        if self.weights == RANDOM and TOKENIZER not in self.artifact.manifest.files:
            self._refuse_chat_flags("the artifact has no tokenizer. Drop it, or give --weights MODEL.")
            logger.info("There is no tokenizer: the prompt's bytes are its tokens, and the output is token ids.")
            return PromptEncoder(self._encode_bytes, None, is_raw=True)
        if raw:
            return PromptEncoder(self.tokenizer.encode_raw, self.tokenizer, is_raw=True)
        if not self.tokenizer.has_chat_template:
            self._refuse_chat_flags("the model has none. Drop it, or give --chat-template FILE.")
            logger.info("The model has no chat template, so the prompt is raw.")
            return PromptEncoder(self.tokenizer.encode_raw, self.tokenizer, is_raw=True)
        return PromptEncoder(self._encode_message, self.tokenizer, is_raw=False)

    def _encode_message(self, text: str) -> list[int]:
        return self.encode_chat([{"role": "user", "content": text}])

    def _encode_bytes(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        if len(data) > self.model.max_seq_len:
            raise PromptTooLong.of(len(data), self.model.max_seq_len)
        return [byte % self.model.vocab_size for byte in data]

    def _refuse_chat_flags(self, obstacle: str) -> None:
        flags = {
            "--system": self.system,
            "--chat-template": self.chat_template,
            "--chat-template-kwargs": self.chat_template_kwargs or None,
        }
        for flag, value in flags.items():
            if value is not None:
                raise UsageError(f"{flag} works through the chat template, and {obstacle}")
