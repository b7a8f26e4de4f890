"""What each protocol supplies: a `Body`, which becomes questions, and a `Format`, which writes their answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import Field, ValidationError

from runtime_loader.answering import Piece, Question, Refusal
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.server.answer import Answer, Echo
from runtime_loader.server.bounded_json import BoundedJson
from runtime_loader.server.errors import ApiError, Json, invalid, unsupported
from runtime_loader.server.job import Job
from runtime_loader.server.messages import Shape
from runtime_loader.server.model import ServedModel
from runtime_loader.text.prompts import MAX_STOP_TOKENS

MAX_ITEMS = {"messages": 20_000, "input": 20_000, "tools": 2048, "stop": 32, "stop_sequences": 32}
MAX_ITEMS |= {"stop_token_ids": MAX_STOP_TOKENS}
MAX_STOP_LENGTH = 1024
MAX_ANSWERS = 128
"""The most answers to one request: its prompts times `n`."""

StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Body(Shape):
    """A request's JSON. Its parameters are its fields, `ignored` and `neutral_values`, and all others are refused."""

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Parameters that label a request, or ask for a speed, a price or a record of it. They change no answer."""
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {}
    """Features that the server lacks, with the values that ask for none of them."""
    advice: ClassVar[Mapping[str, str]] = {}
    """What to do in place of such a feature."""
    ignores_unknown: ClassVar[bool] = False
    takes_token_ids: ClassVar[bool] = False
    """Whether a prompt may be token ids. The body's size then limits arrays, and the limit on JSON values does not."""
    spellings: ClassVar[Mapping[str, str]] = {}
    """The parameters that stand for fields of `Question` and `Sampling` under other names."""

    model: str | None = None
    stream: bool = False

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        parser = BoundedJson(counts_array_items=not cls.takes_token_ids)
        request = _json_object(parser, body)
        cls.screen(request)
        try:
            return cls.model_validate(request, context=parser)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
            reason = "give an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
            raise invalid(param, reason) from None

    @classmethod
    def screen(cls, request: Json) -> None:
        """The refusals that need no look inside a value, so that they come before validation."""
        known = cls.model_fields
        for name, value in request.items():
            if value is None or name in cls.ignored:
                continue
            if name in cls.neutral_values:
                if value not in cls.neutral_values[name]:
                    raise unsupported(name, cls.advice.get(name, "Leave it out."))
            elif name not in known:
                if not cls.ignores_unknown:
                    raise unknown(name)
            elif name in MAX_ITEMS and isinstance(value, list):
                require_at_most(MAX_ITEMS[name], len(value), name)

    def require_model(self, model: ServedModel) -> None:
        model.require_name(self.model)

    def questions(self, model: ServedModel) -> list[Question]:
        """One for each prompt. A request that needs no tokens from the model has none."""
        return []

    @property
    def answers_each(self) -> int:
        return 1

    def echo_of(self, model: ServedModel, question: Question, prompt_ids: list[int]) -> Echo | None:
        return None

    def answers(self, model: ServedModel) -> list[Answer]:
        """Does the work that grows with the body, so it runs off the event loop."""
        questions, answers = self.questions(model), list[Answer]()
        if (count := len(questions) * self.answers_each) > (most := min(MAX_ANSWERS, model.places)):
            message = f"The request asks for {count} answers, and the server's limit is {most}. Split it."
            raise ApiError(400, message, param="n" if self.answers_each > 1 else "prompt", code="too_many_answers")
        for question in questions:
            prepared = model.answerer.prepare(question)
            for run in range(self.answers_each):
                echo = self.echo_of(model, question, prepared.prompt_ids)
                answers.append(Answer(len(answers), prepared, _for_run(question.sampling, run), echo, run > 0))
        return answers

    def sampling(self, defaults: Sampling, **asked: Any) -> Sampling:
        """Front ends send -1 for no `top_k` and no `seed`."""
        for name, value in asked.items():
            if name in ("top_k", "seed") and value == -1:
                value = 0 if name == "top_k" else None
            try:
                defaults = defaults if value is None else replace(defaults, **{name: value})
            except UsageError as error:
                raise self.refusal(Refusal(error.message, name)) from None
        return defaults

    def param_for(self, field: str) -> str:
        return self.spellings.get(field, field)

    def refusal(self, error: MpkcError) -> ApiError:
        """A refusal from below the server, in this protocol's words."""

        def spell(keyword: str, _: str | None) -> str:
            is_asked = keyword in Question.__dataclass_fields__ or keyword in Sampling.__dataclass_fields__
            return f"`{self.param_for(keyword)}`" if is_asked else "the server's limit"

        if not isinstance(error, Refusal):
            prompt = "messages" if "messages" in type(self).model_fields else "prompt"
            error = Refusal(error.message, "max_new_tokens" if option("max_new_tokens") in error.message else prompt)
        return ApiError(400, error.spelled(spell), param=self.param_for(error.field), code=error.code)


AnyBody = TypeVar("AnyBody", bound=Body)


class Format(ABC, Generic[AnyBody]):
    """The JSON of one request's answers. It is made off the event loop, and keeps of the body only what is small."""

    id_prefix: ClassVar[str]
    stream_type: ClassVar[bytes] = b"text/event-stream; charset=utf-8"

    def __init__(self, job: Job, model: ServedModel, body: AnyBody) -> None:
        self._job, self._model = job, model

    def opening(self) -> bytes:
        """What a stream starts with."""
        return b""

    def events(self, answer: Answer, piece: Piece) -> bytes:
        """What a stream says of this piece."""
        raise NotImplementedError

    def ending(self, failure: ApiError | None) -> bytes:
        """What a stream ends with. A failure comes after the status line, so it is sent as an event."""
        raise NotImplementedError

    def collect(self, answer: Answer, piece: Piece) -> None:
        """Keeps the piece for `whole`."""
        raise NotImplementedError

    @abstractmethod
    def whole(self) -> object:
        """The reply to a request that does not stream. It may hold `Encoded` values."""


def require_at_most(limit: int, count: int, name: str) -> None:
    if count > limit:
        message = f"`{name}` has {count} items, and the server's limit is {limit}."
        raise ApiError(400, message, param=name, code="array_above_max_length")


def unknown(name: str) -> ApiError:
    message = f"The parameter `{name}` is not supported. Leave it out."
    return ApiError(400, message, param=name, code="unsupported_parameter")


def _for_run(sampling: Sampling, run: int) -> Sampling:
    """With one seed, a prompt's answers would all be the same."""
    return replace(sampling, seed=(sampling.seed + run) % 2**64) if run and sampling.seed is not None else sampling


def _json_object(parser: BoundedJson, body: bytes | bytearray) -> Json:
    try:
        parsed = parser.parse(body)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return parsed
