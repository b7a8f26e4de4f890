"""What a caller asks of a model, in no protocol's words, and how that is refused."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.markup import ToolChoice
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.text.generation_config import GREEDY
from runtime_loader.text.template import Message

Code = Literal["invalid_value", "unsupported_value", "no_chat_template", "context_length_exceeded"]


@dataclass(frozen=True, kw_only=True)
class Question:
    """It has `messages` or a `prompt`, and at most one of `json_schema`, `regex` and `choices`."""

    messages: Sequence[Message] | None = None
    prompt: str | Sequence[int] | None = None
    """Text or token ids, which the answer continues. No template applies, and the answer has no markup."""

    tools: Sequence[dict[str, Any]] = ()
    """As in OpenAI's chat API."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None

    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    max_new_tokens: int | None = None
    ignore_eos: bool = False
    """Also ignores the checkpoint's own stop strings."""
    skip_special_tokens: bool = True
    keep_markup: bool = False
    """Leaves reasoning and calls in the content, as the model wrote them."""
    sampling: Sampling = GREEDY
    score_prompt: bool = False

    @property
    def prompt_field(self) -> str:
        return "prompt" if self.messages is None else "messages"

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The tools that the model is told of."""
        return [] if self.tool_choice == "none" else list(self.tools)


class Refusal(UsageError):
    """A question that can't be answered. `field` is the one of `Question` to blame.

    A server may tell the message to a client. `cause`, if there is one, says it to the owner of the files.
    """

    def __init__(
        self, message: str, field: str = "", code: Code = "invalid_value", cause: MpkcError | None = None
    ) -> None:
        super().__init__(message)
        self.field, self.code, self.cause = field, code, cause


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except MpkcError as error:
        raise Refusal(error.message, field, cause=error) from None


@contextmanager
def for_the_owner() -> Iterator[None]:
    """Replaces a refusal with its cause, which may name files and the options of a build."""
    try:
        yield
    except Refusal as refusal:
        raise refusal.cause or UsageError(refusal.message) from None
