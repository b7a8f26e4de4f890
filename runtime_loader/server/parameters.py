"""The bodies of requests: what is accepted, and how all else is refused."""

from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError, field_validator

from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.scheduling.sampling import MAX_TOP_LOGPROBS, Sampling
from runtime_loader.server.bounded_json import BoundedJson
from runtime_loader.server.errors import ApiError, Json, unsupported
from runtime_loader.server.messages import Message, Shape, Tool

MAX_ITEMS = {"messages": 20_000, "tools": 2048, "stop": 32}
MAX_STOP_LENGTH = 1024

_IGNORED = frozenset(
    {"user", "metadata", "safety_identifier", "store", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
"""Parameters that label a request, or ask for a speed, a price or a record of it. Ignoring them changes no answer."""
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "n": [1],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "verbosity": ["medium"],
}
"""Features that the server lacks, with the values that ask for none of them."""
_RESERVED_TEMPLATE_VARIABLES = frozenset({"messages", "tools"})


class StreamOptions(Shape):
    include_usage: bool = False
    include_obfuscation: bool = False


class Parameters(Shape):
    prompt_param: ClassVar[str]
    takes_token_ids: ClassVar[bool] = False
    """Whether a prompt may be token ids. The context then limits arrays, and the limit on JSON values does not."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    return_token_ids: bool = False

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        parser = BoundedJson(counts_array_items=not cls.takes_token_ids)
        request = _json_object(parser, body)
        cls._screen(request)
        try:
            parameters = cls.model_validate(request, context=parser)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
            reason = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"`{param}` is not valid: {reason}.", param=param, code="invalid_value") from None
        parameters.refuse_unsupported()
        return parameters

    @classmethod
    def _screen(cls, request: Json) -> None:
        """The refusals that need no look inside a value, so that they come before validation."""
        for name, value in request.items():
            if value is None or name in _IGNORED:
                continue
            if name in _NEUTRAL_VALUES:
                if value not in _NEUTRAL_VALUES[name]:
                    raise unsupported(name)
            elif name not in cls.model_fields:
                raise _unknown(name)
            elif name in MAX_ITEMS and isinstance(value, list) and len(value) > MAX_ITEMS[name]:
                message = f"`{name}` has {len(value)} items, and the server's limit is {MAX_ITEMS[name]}."
                raise ApiError(400, message, param=name, code="array_above_max_length")
            elif name == "stream_options" and isinstance(value, dict):
                for key in value:
                    if key not in StreamOptions.model_fields and value[key] is not None:
                        raise _unknown(f"{name}.{key}")

    def refuse_unsupported(self) -> None:
        """Refuses values that are well formed, but that the server cannot honour."""

    def refusal(self, error: MpkcError) -> ApiError:
        """The engine's refusal of this request, in the API's words. A client can set only one of its options."""
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        message = error.spelled(
            lambda keyword, _: f"`{limit}`" if keyword == "max_new_tokens" else "the server's limit"
        )
        blames_limit = self.token_limit and option("max_new_tokens") in error.message
        return ApiError(400, message, param=limit if blames_limit else self.prompt_param, code="invalid_value")

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to report beside each chosen one, or None for no log-probabilities at all."""
        raise NotImplementedError

    def sampling(self, defaults: Sampling) -> Sampling:
        asked: Json = {field.name: getattr(self, field.name, None) for field in fields(Sampling)}
        asked["logprobs"] = self.alternatives
        sampling = defaults
        for name, value in asked.items():
            try:
                sampling = sampling if value is None else replace(sampling, **{name: value})
            except UsageError as error:
                raise ApiError(400, str(error), param=name, code="invalid_value") from None
        return sampling

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [text for text in (stop if isinstance(stop, list) else [stop]) if text != ""]

    @field_validator("top_k")
    @classmethod
    def _minus_one_keeps_all(cls, top_k: int) -> int:
        return 0 if top_k == -1 else top_k

    @field_validator("seed")
    @classmethod
    def _minus_one_draws_a_seed(cls, seed: int) -> int | None:
        return None if seed == -1 else seed


class CompletionParameters(Parameters):
    prompt_param, takes_token_ids = "prompt", True

    prompt: str | list[int]
    logprobs: int | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def without_prompt(self) -> Self:
        return self.model_copy(update={"prompt": ""})

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        match prompt:
            case [str() | list() as only]:
                prompt = only
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            return prompt
        raise ValueError("give one text or one list of token ids, and a request of its own for each further prompt")


class ChatParameters(Parameters):
    prompt_param = "messages"

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def refuse_unsupported(self) -> None:
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", 'A call cannot be forced: use "auto" or "none".')
        if self.top_logprobs and not self.logprobs:
            raise unsupported("top_logprobs", "It needs `logprobs` to be true.")
        if reserved := _RESERVED_TEMPLATE_VARIABLES & self.chat_template_kwargs.keys():
            raise unsupported("chat_template_kwargs", f"It may not set `{min(reserved)}`.")

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def without_prompt(self) -> Self:
        return self.model_copy(update={"messages": [], "tools": [], "chat_template_kwargs": {}})

    @property
    def offered_tools(self) -> list[Json]:
        return [] if self.tool_choice == "none" else [tool.model_dump() for tool in self.tools]


def _unknown(name: str) -> ApiError:
    message = f"The parameter `{name}` is not supported. Leave it out."
    return ApiError(400, message, param=name, code="unsupported_parameter")


def _json_object(parser: BoundedJson, body: bytes | bytearray) -> Json:
    try:
        parsed = parser.parse(body)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return parsed
