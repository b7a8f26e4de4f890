import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from mpkc import api
from mpkc.cli.answers import show
from mpkc.cli.options import (
    answer_options,
    loading_options,
    lora_option,
    pop_sampling,
    sampling_options,
    scheduling_options,
    template_options,
    with_artifact,
)
from mpkc.cli.processes import on_all_processes
from mpkc.cli.prompt_files import read_standard_input
from mpkc.cli.prompts import QuestionBuilder
from runtime_loader.answering import Answerer, Question
from runtime_loader.answering.batch import Batch, Reply
from runtime_loader.answering.question import for_the_owner
from runtime_loader.errors import MpkcError, as_flag
from runtime_loader.text.generation_config import SAMPLING_KEYS, STOP_STRINGS, GenerationConfig, with_options
from runtime_loader.text.prompts import PromptTooLong
from runtime_loader.text.template import Message

logger = logging.getLogger("mpkc")

_CLEAR = "/clear"
_PROMPT = "> "


@click.command()
@loading_options
@lora_option
@answer_options
@template_options
@sampling_options
@scheduling_options
@on_all_processes
def chat(
    system: str | None,
    max_new_tokens: int | None,
    stops: tuple[str, ...],
    chat_template: str | None,
    chat_template_kwargs: dict[str, Any],
    allow_special_tokens: bool,
    **options: Any,
) -> None:
    """Talk to a model, one message a line. Sampling follows the checkpoint unless you say otherwise.

    OUT is an artifact, or a model, which is built into the cache first. Either is a folder or a Hub id.
    """
    # All that can be refused without the weights is refused before they load.
    flags, options = pop_sampling(options), with_artifact(options)
    settings = Question(max_new_tokens=max_new_tokens, stop=stops)
    builder = QuestionBuilder(
        options["out"], options["weights"], system, chat_template, chat_template_kwargs, allow_special_tokens, settings
    )
    config = GenerationConfig(builder.text_files)
    config.stop_strings()
    builder.settings = replace(settings, sampling=with_options(config.sampling(), flags))
    with suppress(PromptTooLong):  # A shorter message may fit.
        builder.check(builder.conversation([{"role": "user", "content": "Hello"}]))

    if options["max_batch"] is None:
        options["max_batch"] = 1
    with api.load(**options) as engine:
        engine.reserve_for_serving()  # A pool that grew would lose the turns so far.
        engine.generation_config.warn_of_unapplied((*SAMPLING_KEYS, STOP_STRINGS), builder.model.max_seq_len)
        _converse(builder, Answerer(engine, builder.tokenizer))


def _converse(builder: QuestionBuilder, answerer: Answerer) -> None:
    turns: list[Message] = []
    for line in _lines():
        if line == _CLEAR:
            turns.clear()
            continue
        message, batch, prepared = {"role": "user", "content": line}, Batch(), None
        try:
            with for_the_owner():
                prepared = answerer.prepare(builder.conversation([*turns, message]))
            answer = batch.submit(prepared)
        except MpkcError as error:
            if prepared is None and not isinstance(error, PromptTooLong):
                raise  # The template or the tokenizer failed, and a new conversation would not help.
            refusal = f"The conversation does not fit. {error.spelled(as_flag)} {_CLEAR} starts a new one."
            if not sys.stdin.isatty():
                raise MpkcError(refusal) from None
            logger.warning(refusal)
            continue
        with batch, suppress(KeyboardInterrupt):
            show(batch.follow(answer))
        print(flush=True)
        _warn_if_full(reply := answer.reply(), builder.settings.max_new_tokens)
        turns += [message, reply.message]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        logger.info("Ctrl-C cancels an answer, %s forgets the conversation, and Ctrl-D ends it.", _CLEAR)
    read = _edited_line if sys.stdin.isatty() and sys.stdout.isatty() else _plain_line
    while text := read():
        if line := text.strip():
            yield line


def _edited_line() -> str:
    """Importing readline gives `input` editing keys and a history. It draws on stdout, and some Pythons lack it."""
    with suppress(ImportError):
        import readline  # noqa: F401
    try:
        return input(_PROMPT) + "\n"
    except EOFError:
        print()
        return ""


def _plain_line() -> str:
    if sys.stdin.isatty():
        click.echo(_PROMPT, nl=False, err=True)
    return read_standard_input(sys.stdin.buffer.readline)


def _warn_if_full(reply: Reply, max_new_tokens: int | None) -> None:
    if reply.finish_reason == "length" and len(reply.token_ids) != max_new_tokens:
        tokens = len(reply.prompt_token_ids) + len(reply.token_ids)
        logger.warning("The context is full at %d tokens, which cut the answer off. %s starts anew.", tokens, _CLEAR)
