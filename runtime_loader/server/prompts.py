"""Turns a request's text or messages into token ids. It can take seconds, so it runs off the event loop."""

from dataclasses import dataclass

from runtime_loader.server.errors import ApiError, unsupported
from runtime_loader.server.parameters import ChatParameters, CompletionParameters
from runtime_loader.text import Tokenizer
from runtime_loader.text.control_tokens import THINK
from runtime_loader.text.template import TemplateError


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    opens_reasoning: bool = False
    """Whether the template wrote the opening tag, so that the model will write only the closing one."""


def completion_prompt(parameters: CompletionParameters, tokenizer: Tokenizer | None) -> Prompt:
    if isinstance(parameters.prompt, list):
        return Prompt(parameters.prompt)
    if tokenizer is None:
        raise unsupported("prompt", "The model has no tokenizer, so give a list of token ids.")
    return Prompt(tokenizer.encode_raw(parameters.prompt))


def chat_prompt(parameters: ChatParameters, tokenizer: Tokenizer | None) -> Prompt:
    if tokenizer is None or not tokenizer.has_chat_template:
        message = "The model has no chat template. Use /v1/completions, or start the server with --chat-template."
        raise ApiError(400, message, param="messages", code="no_chat_template")
    messages = [message.for_template() for message in parameters.messages]
    without_tools = {**parameters.chat_template_kwargs, "tools": None}
    variables = without_tools | {"tools": parameters.offered_tools or None}
    try:
        text = tokenizer.render_chat(messages, **variables)
        ignores_tools = parameters.offered_tools and text == tokenizer.render_chat(messages, **without_tools)
    except TemplateError as error:
        message = f"The chat template {error.reason}"
        raise ApiError(400, message, param="messages", code="invalid_value") from None
    if ignores_tools:
        raise unsupported("tools", "The chat template ignores them. Start the server with another --chat-template.")
    return Prompt(tokenizer.encode_rendered(text), opens_reasoning=text.rstrip().endswith(THINK))
