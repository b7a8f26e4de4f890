"""From generations to their text, for `run` and `chat`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from runtime_loader.engine import Engine
from runtime_loader.scheduling.backend import Choice
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.text import AnswerText, Tokenizer


@dataclass
class Answerer:
    """Asks an engine any number of prompts with the same settings."""

    engine: Engine
    tokenizer: Tokenizer | None
    is_raw: bool
    """Whether an answer continues the prompt's text, and is not a turn of its own."""
    max_new_tokens: int | None
    sampling: Sampling
    stops: Sequence[str]
    _changed: "SimpleQueue[Answer]" = field(default_factory=SimpleQueue, init=False)

    def ask(self, prompt_ids: list[int]) -> "Answer":
        return Answer(self, prompt_ids, self._changed.put)

    def follow(self, answer: "Answer") -> Iterator[str]:
        """An answer's text as it arrives. The others are read meanwhile, so that they too end at their stop strings."""
        shown = 0
        while True:
            yield from answer.chunks[shown:]
            shown = len(answer.chunks)
            if answer.finish_reason:
                return
            self._changed.get().read()


class Answer:
    def __init__(self, asker: Answerer, prompt_ids: list[int], on_change: "Callable[[Answer], None]") -> None:
        self.prompt_ids = prompt_ids
        self.choices: list[Choice] = []
        self.chunks: list[str] = []
        self.finish_reason: str | None = None
        after = prompt_ids if asker.is_raw else ()
        self._text = AnswerText(asker.tokenizer, asker.stops, asker.engine.end_tokens, after=after)
        self._generation = asker.engine.submit(
            prompt_ids, max_new_tokens=asker.max_new_tokens, sampling=asker.sampling, notify=lambda: on_change(self)
        )

    @property
    def text(self) -> str:
        return "".join(self.chunks)

    def read(self) -> None:
        """Turns the tokens that have arrived into text."""
        if self.finish_reason:
            return
        for choice in self._generation.poll():
            self.choices.append(choice)
            self.chunks.append(self._text.push(choice.token))
            if self._text.has_stopped:
                break
        if self._text.has_stopped or self._generation.done:
            self.chunks.append(self._text.finish())
            self.finish_reason = "stop" if self._text.has_stopped else self._generation.finish_reason
            self._generation.cancel()

    def cancel(self) -> None:
        self._generation.cancel()
        self.finish_reason = "cancelled"

    def describe(self) -> dict[str, Any]:
        description = {
            "text": self.text,
            "prompt_token_ids": self.prompt_ids,
            "token_ids": [choice.token for choice in self.choices],
            "finish_reason": self.finish_reason,
            "steps": min(self._generation.steps, len(self.choices)),  # It may have run on past a stop string.
        }
        if self._generation.drafted_tokens:
            description["drafted_tokens"] = self._generation.drafted_tokens
            description["accepted_tokens"] = self._generation.accepted_tokens
        if self.choices[0].logprob is None:
            return description
        logprobs = [{"logprob": choice.logprob, "top_logprobs": choice.top_logprobs} for choice in self.choices]
        return description | {"logprobs": logprobs}
