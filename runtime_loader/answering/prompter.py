"""From a question to its prompt's tokens. It needs no weights, so a command can refuse before they load."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from runtime_loader.answering.question import Question, Refusal, blaming
from runtime_loader.artifact.manifest import ModelInfo
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.errors import option
from runtime_loader.markup import Markup
from runtime_loader.text import Tokenizer
from runtime_loader.text.control_tokens import ChatText
from runtime_loader.text.prompts import PromptTooLong, check_prompt
from runtime_loader.text.template import NoTemplate, TemplateError, check_messages

_NO_TEMPLATE = "The model has no chat template. Use /v1/completions, or start the server with --chat-template."


class Prompt(NamedTuple):
    token_ids: list[int]
    chat: str | None = None
    """The rendered conversation, if the question has messages."""


@dataclass(frozen=True)
class Prompter:
    model: ModelInfo
    text_files: Checkpoint
    tokenizer: Tokenizer | None

    @cached_property
    def markup(self) -> Markup:
        assert self.tokenizer is not None, "only a chat has markup"
        return Markup.of(self.tokenizer, self.text_files)

    def prompt(self, question: Question) -> Prompt:
        """A prompt that leaves room for an answer."""
        prompt = self.encode(question)
        with blaming(question.prompt_field):
            try:
                return prompt._replace(token_ids=check_prompt(self.model, prompt.token_ids, new_tokens=1))
            except PromptTooLong as error:
                raise self._too_long(question, str(len(prompt.token_ids)), error) from None

    def encode(self, question: Question) -> Prompt:
        """The prompt may be too long for the model. Only text far past the context is refused."""
        with blaming(question.prompt_field):
            try:
                return self._raw_prompt(question) if question.messages is None else self._chat_prompt(question)
            except PromptTooLong as error:
                raise self._too_long(question, "more", error) from None
            except NoTemplate as error:
                raise Refusal(_NO_TEMPLATE, "messages", "no_chat_template", error) from None
            except TemplateError as error:
                raise Refusal(f"The chat template {error.reason}", "messages", cause=error) from None

    def _raw_prompt(self, question: Question) -> Prompt:
        assert question.prompt is not None, "a question has messages or a prompt"
        if question.offered_tools:
            raise Refusal("Tools need messages, and not a raw prompt.", "tools", "unsupported_value")
        if isinstance(question.prompt, bytes):
            raise Refusal("A prompt is text or a list of token ids, and not bytes. Decode them.", "prompt")
        if not isinstance(question.prompt, str):
            return Prompt(list(question.prompt))
        if self.tokenizer is None:
            raise Refusal("The model has no tokenizer, so give a list of token ids.", "prompt", "unsupported_value")
        return Prompt(self.tokenizer.encode_raw(question.prompt))

    def _chat_prompt(self, question: Question) -> Prompt:
        if self.tokenizer is None or not self.tokenizer.has_chat_template:
            raise NoTemplate.new()
        check_messages(question.messages)
        tools = question.offered_tools
        chat = self._render(self.tokenizer, question, {"tools": self.markup.tools_for_template(tools)} if tools else {})
        if tools and chat == self._render(self.tokenizer, question, {"tools": None}):
            message = "The chat template ignores tools. Leave them out, or use another template (--chat-template)."
            raise Refusal(message, "tools", "unsupported_value")
        if tools and not self.markup.reads_calls:
            message = "mpkc can't parse this model's tool calls, so they would come back as text. Leave the tools out."
            raise Refusal(message, "tools", "unsupported_value")
        return Prompt(self.tokenizer.encode_rendered(chat), chat)

    def _render(self, tokenizer: Tokenizer, question: Question, overrides: dict[str, Any]) -> ChatText:
        assert question.messages is not None
        variables: dict[str, Any] = {}
        if (effort := question.reasoning_effort) is not None:  # A template reads one of the two, or neither.
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= {**question.template_kwargs, **overrides}
        messages = self.markup.for_template(question.messages)
        if not question.continue_final_message:
            return tokenizer.render_chat(messages, **variables)
        if variables.get("add_generation_prompt"):
            message = f"{option('continue_final_message')} opens no new turn, so leave out add_generation_prompt."
            raise Refusal(message, "continue_final_message")
        return tokenizer.render_unfinished_chat(messages, **variables)

    def _too_long(self, question: Question, tokens: str, cause: PromptTooLong) -> Refusal:
        message = (
            f"This model's maximum context length is {self.model.max_seq_len} tokens, the answer included, "
            f"and the prompt has {tokens}. Shorten it."
        )
        return Refusal(message, question.prompt_field, "context_length_exceeded", cause)
