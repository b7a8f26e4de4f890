"""From what a user writes to a question, for `run` and `chat`. None of it needs the weights."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime_loader.answering import Question
from runtime_loader.answering.constraints import content_rule
from runtime_loader.answering.prompter import Prompter
from runtime_loader.answering.question import for_the_owner
from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import UsageError
from runtime_loader.text import Tokenizer, end_token_ids
from runtime_loader.text.files import TOKENIZER
from runtime_loader.text.grammar import Grammars
from runtime_loader.text.prompts import PromptTooLong
from runtime_loader.text.template import Message
from runtime_loader.weights.sources import RANDOM, find_text

logger = logging.getLogger("mpkc")


@dataclass
class QuestionBuilder:
    out: str | os.PathLike[str]
    weights: str | None
    system: str | None
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    allow_special_tokens: bool
    settings: Question
    """What all the questions share."""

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
    def tokenizer(self) -> Tokenizer | None:
        """None if the artifact has no tokenizer and runs on random weights."""
        if self.weights == RANDOM and TOKENIZER not in self.artifact.manifest.files:
            return None
        tokenizer = Tokenizer.from_checkpoint(self.text_files).with_template_variables(self.chat_template_kwargs)
        tokenizer = tokenizer.for_prompts(self.model.max_seq_len, self.allow_special_tokens)
        return tokenizer if self.chat_template is None else tokenizer.with_chat_template(self.chat_template)

    def check(self, question: Question) -> None:
        """Refuses a prompt that the engine would refuse."""
        with for_the_owner():
            self._prompter.prompt(question)

    def grammars_for(self, rule: str) -> Grammars:
        """Refuses a rule that they can't honour."""
        if self.tokenizer is None:
            raise UsageError("The artifact has no tokenizer, so its text can't be constrained. Give --weights MODEL.")
        size = self.model.vocab_size
        grammars = Grammars(self.tokenizer, size, [x for x in end_token_ids(self.text_files) if 0 <= x < size])
        grammars.compile(f"start: {rule}")
        return grammars

    def conversation(self, turns: list[Message]) -> Question:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return replace(self.settings, messages=[*opening, *turns], keep_markup=self._keeps_markup)

    def for_single_prompts(self, raw: bool) -> Callable[[str], Question]:
        """A prompt is a user's message, unless `raw` or there is no template."""
        if raw:
            self._refuse_chat_flags("--raw leaves it out. Drop one of them.")
        if self.tokenizer is None:
            self._refuse_chat_flags("the artifact has no tokenizer. Drop it, or give --weights MODEL.")
            logger.info("There is no tokenizer: the prompt's bytes are its tokens, and the output is token ids.")
            return lambda text: replace(self.settings, prompt=self._encode_bytes(text))
        if not raw and self.tokenizer.has_chat_template:
            return lambda text: self.conversation([{"role": "user", "content": text}])
        if not raw:
            self._refuse_chat_flags("the model has none. Drop it, or give --chat-template FILE.")
            logger.info("The model has no chat template, so the prompt is raw.")
        return lambda text: replace(self.settings, prompt=text)

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.model, self.text_files, self.tokenizer)

    @cached_property
    def _keeps_markup(self) -> bool:
        """An answer is printed as it was written, unless it has to match a pattern or its tags would not show."""
        if self.tokenizer is None or content_rule(self.settings) is not None:
            return False
        return set(self.tokenizer.special_names.values()).isdisjoint(self._prompter.markup.tags)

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
