"""A loaded engine as the API presents it: a name, and the way from a request to its prompt and its answer's reader."""

import logging
import time
from dataclasses import dataclass

from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.server import Settings
from runtime_loader.server.answer_reader import Reader
from runtime_loader.server.errors import ApiError, Json, printable, unsupported
from runtime_loader.server.markup import MarkupParser
from runtime_loader.server.parameters import ChatParameters, CompletionParameters
from runtime_loader.text import AnswerText, Tokenizer
from runtime_loader.text.control_tokens import TAGS, THINK
from runtime_loader.text.files import TOKENIZER
from runtime_loader.text.generation_config import SAMPLING_KEYS, STOP_STRINGS
from runtime_loader.text.prompts import PromptTooLong, check_prompt
from runtime_loader.text.template import TemplateError

logger = logging.getLogger("mpkc")

AnyParameters = ChatParameters | CompletionParameters


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    opens_reasoning: bool = False
    """Whether the template wrote the opening tag, so that the model will write only the closing one."""


def _completion_prompt(parameters: CompletionParameters, tokenizer: Tokenizer | None) -> Prompt:
    if isinstance(parameters.prompt, list):
        return Prompt(parameters.prompt)
    if tokenizer is None:
        raise unsupported("prompt", "The model has no tokenizer, so give a list of token ids.")
    return Prompt(tokenizer.encode_raw(parameters.prompt))


def _chat_prompt(parameters: ChatParameters, tokenizer: Tokenizer | None) -> Prompt:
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


class ServedModel:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        info = engine.artifact.manifest.model
        assert info is not None, "only a model can generate"
        self.engine, self._info = engine, info
        self.name = printable(settings.served_model_name or info.name)
        self.max_seq_len = info.max_seq_len
        self._created = int(time.time())
        self._tokenizer = _choose_tokenizer(engine, info.max_seq_len, settings)
        self._stop_strings = engine.generation_config.stop_strings()
        engine.generation_config.warn_of_unapplied((*SAMPLING_KEYS, STOP_STRINGS), info.max_seq_len)

    def describe(self) -> Json:
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "mpkc",
            "max_model_len": self.max_seq_len,
        }

    def require_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model `{name}` does not exist here. This server has `{self.name}`."
            raise ApiError(404, message, param="model", code="model_not_found")

    def prompt(self, parameters: AnyParameters) -> Prompt:
        """Encoding a prompt can take seconds, so this runs off the event loop."""
        param = parameters.prompt_param
        try:
            if isinstance(parameters, ChatParameters):
                prompt = _chat_prompt(parameters, self._tokenizer)
            else:
                prompt = _completion_prompt(parameters, self._tokenizer)
            if len(prompt.token_ids) >= self.max_seq_len:
                raise self._too_long(param, str(len(prompt.token_ids)))
            check_prompt(self._info, prompt.token_ids, new_tokens=1)
        except PromptTooLong:
            raise self._too_long(param, "more") from None
        except MpkcError as error:
            raise ApiError(400, str(error), param=param, code="invalid_value") from None
        return prompt

    def reader(self, parameters: AnyParameters, prompt: Prompt) -> Reader:
        end_tokens, own_stops = ((), ()) if parameters.ignore_eos else (self.engine.end_tokens, self._stop_strings)
        stops = [*parameters.stop, *own_stops]
        if not isinstance(parameters, ChatParameters):
            return Reader(AnswerText(self._tokenizer, stops, end_tokens, after=prompt.token_ids), None)
        markup = MarkupParser(
            in_reasoning=prompt.opens_reasoning,
            tools=bool(parameters.offered_tools),
            one_call=not parameters.parallel_tool_calls,
        )
        return Reader(AnswerText(self._tokenizer, stops, end_tokens, shown_tags=TAGS), markup)

    def token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else f"<{token}>".encode()

    def _too_long(self, param: str, tokens: str) -> ApiError:
        message = (
            f"This model's maximum context length is {self.max_seq_len} tokens, the answer included, "
            f"and the prompt has {tokens}. Shorten it."
        )
        return ApiError(400, message, param=param, code="context_length_exceeded")


def _choose_tokenizer(engine: Engine, max_seq_len: int, settings: Settings) -> Tokenizer | None:
    if engine.weights.tensors is None and TOKENIZER not in engine.artifact.manifest.files:
        if settings.chat_template is not None:
            raise UsageError("--chat-template needs a tokenizer, and --weights random brings none. Drop one of them.")
        logger.info("There is no tokenizer: prompts must be token ids, and the output is token ids.")
        return None
    tokenizer = engine.tokenizer.for_prompts(max_seq_len, settings.allow_special_tokens)
    tokenizer = tokenizer.with_template_variables(settings.chat_template_kwargs)
    if settings.chat_template is None:
        return tokenizer
    tokenizer = tokenizer.with_chat_template(settings.chat_template)
    # A broken template is to stop the server now, and not to be blamed on every client later.
    tokenizer.render_chat([{"role": "user", "content": "Hello"}])
    return tokenizer
