import logging
import sys
from collections.abc import Iterator
from typing import Any

import click

from mpkc import api
from mpkc.cli.answers import Answer, Answerer
from mpkc.cli.options import (
    answer_options,
    loading_options,
    pop_sampling,
    sampling_options,
    scheduling_options,
    template_options,
)
from mpkc.cli.prompt_files import read_standard_input
from mpkc.cli.prompts import PromptBuilder
from runtime_loader.errors import MpkcError, as_flag
from runtime_loader.text.generation_config import SAMPLING_KEYS, STOP_STRINGS, GenerationConfig, with_options
from runtime_loader.text.prompts import PromptTooLong
from runtime_loader.text.template import Message

logger = logging.getLogger("mpkc")

_CLEAR = "/clear"


@click.command()
@loading_options
@answer_options
@template_options
@sampling_options
@scheduling_options
def chat(
    system: str | None,
    max_new_tokens: int | None,
    stops: tuple[str, ...],
    chat_template: str | None,
    chat_template_kwargs: dict[str, Any],
    allow_special_tokens: bool,
    **options: Any,
) -> None:
    """Talk to the artifact in OUT, one message a line. Sampling follows the checkpoint unless you say otherwise."""
    # All that can be refused without the weights is refused before they load.
    builder = PromptBuilder(
        options["out"], options["weights"], system, chat_template, chat_template_kwargs, allow_special_tokens
    )
    config = GenerationConfig(builder.text_files)
    sampling = with_options(config.sampling(), pop_sampling(options))
    stops += config.stop_strings()
    builder.encode_chat([{"role": "user", "content": "Hello"}])

    if options["max_batch"] is None:
        options["max_batch"] = 1
    with api.load(**options) as engine:
        engine.reserve_for_serving()  # A pool that grew would lose the turns so far.
        engine.generation_config.warn_of_unapplied((*SAMPLING_KEYS, STOP_STRINGS), builder.model.max_seq_len)
        _converse(builder, Answerer(engine, builder.tokenizer, False, max_new_tokens, sampling, stops))


def _converse(builder: PromptBuilder, answerer: Answerer) -> None:
    turns: list[Message] = []
    for line in _lines():
        if line == _CLEAR:
            turns.clear()
            continue
        question = {"role": "user", "content": line}
        prompt_ids = None
        try:
            prompt_ids = builder.encode_chat([*turns, question])
            answer = answerer.ask(prompt_ids)
        except MpkcError as error:
            if prompt_ids is None and not isinstance(error, PromptTooLong):
                raise  # The template or the tokenizer failed, and a new conversation would not help.
            refusal = f"The conversation does not fit. {error.spelled(as_flag)} {_CLEAR} starts a new one."
            if not sys.stdin.isatty():
                raise MpkcError(refusal) from None
            logger.warning(refusal)
            continue
        _show(answerer, answer)
        turns += [question, {"role": "assistant", "content": answer.text}]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        logger.info("Ctrl-C cancels an answer, %s forgets the conversation, and Ctrl-D ends it.", _CLEAR)
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (text := read_standard_input(sys.stdin.buffer.readline)):
            return
        if line := text.strip():
            yield line


def _show(answerer: Answerer, answer: Answer) -> None:
    try:
        for chunk in answerer.follow(answer):
            print(chunk, end="", flush=True)
    except KeyboardInterrupt:
        answer.cancel()
    print(flush=True)
    if answer.finish_reason == "length" and len(answer.choices) != answerer.max_new_tokens:
        tokens = len(answer.prompt_ids) + len(answer.choices)
        logger.warning("The context is full at %d tokens, which cut the answer off. %s starts anew.", tokens, _CLEAR)
