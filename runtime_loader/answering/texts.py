"""An engine's methods that take and give text."""

import reprlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from runtime_loader.answering.answerer import Answerer, Prepared
from runtime_loader.answering.batch import Batch, Reply
from runtime_loader.answering.keywords import ChatKeywords, CompleteKeywords, for_template, question_of
from runtime_loader.answering.question import Question, for_the_owner
from runtime_loader.errors import MpkcError, UsageError, option
from runtime_loader.text.generation_config import STOP_STRINGS

if TYPE_CHECKING:
    from runtime_loader.engine import Engine


class Stream:
    """Iterates over the pieces of an answer's text. Closing or dropping it cancels the request."""

    def __init__(self, prepared: Prepared) -> None:
        batch = Batch()
        self._answer, self._texts = batch.submit(prepared), _texts_of(batch)
        next(self._texts)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._texts)

    @property
    def reply(self) -> Reply:
        """Waits for the answer's end, unless the stream is closed."""
        for _ in self._texts:
            pass
        return self._answer.reply()

    def close(self) -> None:
        self._texts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def chat(answerer: Answerer, messages: Any, stream: bool, keywords: Mapping[str, Any]) -> Reply | list[Reply] | Stream:
    question = question_of(keywords, ChatKeywords)
    if not isinstance(messages, list | tuple):
        example = [{"role": "user", "content": "Hi"}]
        raise UsageError(f"messages must be a list such as {example}, not {reprlib.repr(messages)}.")
    is_batch = bool(messages) and all(isinstance(each, list | tuple) for each in messages)
    questions = [replace(question, messages=for_template(each)) for each in (messages if is_batch else [messages])]
    return _ask(answerer, questions, is_batch, stream, keywords)


def complete(
    answerer: Answerer, prompts: Any, stream: bool, keywords: Mapping[str, Any]
) -> Reply | list[Reply] | Stream:
    question = question_of(keywords, CompleteKeywords)
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise UsageError(f"A prompt is text or a list of token ids, not {reprlib.repr(prompts)}.")
    prompts = prompts if isinstance(prompts, str) else list(prompts)
    is_batch = not isinstance(prompts, str) and all(isinstance(each, Iterable) for each in prompts)
    questions = [replace(question, prompt=each) for each in (prompts if is_batch else [prompts])]
    return _ask(answerer, questions, is_batch, stream, keywords)


def _ask(
    answerer: Answerer, questions: Sequence[Question], is_batch: bool, stream: bool, keywords: Mapping[str, Any]
) -> Reply | list[Reply] | Stream:
    if stream and is_batch:
        raise UsageError(f"{option('stream', True)} takes one prompt or conversation. Make a call for each.")
    engine, prepared = answerer.engine, []
    for index, question in enumerate(questions):
        try:
            with for_the_owner():
                prepared.append(answerer.prepare(question))
        except MpkcError as error:
            raise (type(error)(f"At index {index}: {error.message}") if is_batch else error) from None
    given = [name for name, value in keywords.items() if value is not None]
    applied = [*given, *["do_sample"] * ("temperature" in given), STOP_STRINGS]
    engine.generation_config.warn_of_unapplied(applied, engine.model.max_seq_len)
    if stream:
        return Stream(prepared[0])
    with Batch() as batch:
        # Requests that start together get a pool that is sized once, and the same batches each time. Holding them back
        # empties the KV cache, which would cost other threads their work.
        with engine.exclusive(0) if len(prepared) > 1 and _is_idle(engine) else nullcontext():
            for each in prepared:
                batch.submit(each)
        replies = list(map(batch.wait, batch.answers))
    return replies if is_batch else replies[0]


def _is_idle(engine: "Engine") -> bool:
    stats = engine.stats()
    return not (stats.running or stats.waiting)


def _texts_of(batch: Batch) -> Generator[str, None, None]:
    """The first item is a dummy to be taken at once: closing a generator that has not started runs none of it."""
    with batch:
        yield ""
        yield from (piece.content for piece in batch.follow(batch.answers[0]) if piece.content)
