"""The bodies of OpenAI's completions and chat completions, with the extensions that vLLM made usual."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, field_validator

from runtime_loader.answering import Question
from runtime_loader.scheduling.sampling import MAX_BIASES, MAX_TOP_LOGPROBS
from runtime_loader.server.answer import Echo
from runtime_loader.server.constraints import (
    ANY_OBJECT,
    Choices,
    ResponseFormat,
    Schema,
    StructuredOutputs,
    read_tool_choice,
)
from runtime_loader.server.errors import Json, invalid, unsupported
from runtime_loader.server.messages import Message, Shape, Tool
from runtime_loader.server.model import ServedModel
from runtime_loader.server.protocol import MAX_ANSWERS, Body, StopString, require_at_most, unknown
from runtime_loader.text import AnswerText

LABELS = frozenset(
    {"user", "metadata", "safety_identifier", "store", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
"""What all of OpenAI's routes ignore."""
_RESERVED_TEMPLATE_VARIABLES = frozenset({"messages", "tools"})


class StreamOptions(Shape):
    include_usage: bool = False
    include_obfuscation: bool = False


class SamplingParameters(Body):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None

    @property
    def sampling_options(self) -> Json:
        return {name: getattr(self, name) for name in SamplingParameters.__annotations__}


class TemplateParameters(Body):
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def template_options(self) -> Json:
        """Fields of a `Question`."""
        if reserved := _RESERVED_TEMPLATE_VARIABLES & self.chat_template_kwargs.keys():
            raise unsupported("chat_template_kwargs", f"It may not set `{min(reserved)}`.")
        opening = {} if self.add_generation_prompt is None else {"add_generation_prompt": self.add_generation_prompt}
        variables = self.chat_template_kwargs | opening
        return {"template_kwargs": variables, "continue_final_message": self.continue_final_message}


class Parameters(SamplingParameters):
    ignored = LABELS | {"prediction", "guided_decoding_backend"}
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {
        "best_of": [1],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "suffix": [""],
        "verbosity": ["medium"],
    }

    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    stop: list[StopString] = Field([])
    stop_token_ids: list[int] = Field([])
    ignore_eos: bool = False
    logit_bias: dict[str, float] = Field({})
    stream_options: StreamOptions = StreamOptions()
    skip_special_tokens: bool = True
    return_token_ids: bool = False

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    @classmethod
    def screen(cls, request: Json) -> None:
        super().screen(request)
        for name, shape in (("stream_options", StreamOptions), ("structured_outputs", StructuredOutputs)):
            known = {field.alias or key for key, field in shape.model_fields.items()}
            for key, value in request[name].items() if isinstance(request.get(name), dict) else ():
                if key not in known and value is not None:
                    raise unknown(f"{name}.{key}")
        if isinstance(biases := request.get("logit_bias"), dict):
            require_at_most(MAX_BIASES, len(biases), "logit_bias")

    @property
    def answers_each(self) -> int:
        return self.n

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to report beside each chosen one, or None for no log-probabilities at all."""
        raise NotImplementedError

    def param_for(self, field: str) -> str:
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        constraints = {name: param for param, name, _ in self._constraints()}
        return (constraints | {"max_new_tokens": limit}).get(field, field)

    def _question(self, model: ServedModel, **fields: Any) -> Question:
        constraints = self._constraints()
        if len(constraints) > 1:
            raise invalid(constraints[1][0], f"`{constraints[0][0]}` constrains the answer already")
        asked = self.sampling_options | {"logprobs": self.alternatives, "logit_bias": self._biases(model) or None}
        return Question(
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            sampling=self.sampling(model.engine.default_sampling, **asked),
            **{name: value for _, name, value in constraints} | fields,
        )

    def _constraints(self) -> list[tuple[str, str, Any]]:
        """Each one that is given: its parameter, its field of `Question` and its value."""
        outputs = self.structured_outputs
        spellings = [
            ("response_format", "json_schema", self.response_format.demanded_schema),
            ("structured_outputs.json", "json_schema", outputs.json_schema),
            ("structured_outputs.json_object", "json_schema", ANY_OBJECT if outputs.json_object else None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choices", outputs.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
        ]
        return [spelling for spelling in spellings if spelling[2] is not None]

    def _biases(self, model: ServedModel) -> dict[int, float]:
        size = model.info.vocab_size
        for key in self.logit_bias:
            if not (key.isdecimal() and len(key) <= len(str(size)) and int(key) < size):
                raise invalid("logit_bias", f"its keys are token ids below {size}, and `{key}` is none")
        return {int(key): bias for key, bias in self.logit_bias.items()}

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [text for text in (stop if isinstance(stop, list) else [stop]) if text != ""]


class CompletionParameters(Parameters):
    takes_token_ids = True

    prompt: list[Any]
    """Texts, or lists of token ids."""
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = None
    echo: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def questions(self, model: ServedModel) -> list[Question]:
        question = self._question(model, score_prompt=self.echo and self.logprobs is not None)
        if question.max_new_tokens == 0:
            if not self.echo:
                raise invalid("max_tokens", "it must be at least 1, unless `echo` is true")
            question = replace(question, max_new_tokens=1)
        return [replace(question, prompt=prompt) for prompt in self.prompt]

    def echo_of(self, model: ServedModel, question: Question, prompt_ids: list[int]) -> Echo | None:
        """Text comes back as it was sent, with the special tokens that it spells."""
        if not self.echo:
            return None
        special = model.tokenizer.special_names.values() if model.tokenizer else ()
        if isinstance(text := question.prompt, str):
            shown = {name for name in special if name in text}
        else:
            shown = set() if self.skip_special_tokens else set(special)
            text = model.decode(prompt_ids, self.skip_special_tokens)
        placer = AnswerText(model.tokenizer, (), (), shown_tags=shown) if question.score_prompt else None
        return Echo(text, placer, is_all=not self.max_completion_tokens and self.max_tokens == 0)

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list):
            require_at_most(MAX_ANSWERS, len(prompt), "prompt")
            if all(map(_is_prompt, prompt)):
                return prompt
        raise ValueError("give a text, a list of token ids, or a list of either")


class ChatParameters(Parameters, TemplateParameters):
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {**Parameters.neutral_values, "echo": [False]}

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def questions(self, model: ServedModel) -> list[Question]:
        if self.top_logprobs and not self.logprobs:
            raise unsupported("top_logprobs", "It needs `logprobs` to be true.")
        tool_choice, tools = read_tool_choice(self.tool_choice, [tool.model_dump() for tool in self.tools])
        question = self._question(
            model,
            messages=[message.for_template() for message in self.messages],
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            **self.template_options,
        )
        return [question]


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))
