import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

import click

from mpkc import api
from mpkc.cli.answers import describe, describe_speed, show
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
from mpkc.cli.prompt_files import Prompt, read_prompts, read_schema, read_standard_input
from mpkc.cli.prompts import QuestionBuilder
from runtime_loader.answering import Answerer, Question
from runtime_loader.answering.batch import Answer, Batch
from runtime_loader.answering.constraints import content_rule
from runtime_loader.answering.question import for_the_owner
from runtime_loader.errors import UsageError
from runtime_loader.text.generation_config import GREEDY, STOP_STRINGS, GenerationConfig, with_options

logger = logging.getLogger("mpkc")


@click.command()
@loading_options
@lora_option
@click.option("--prompt", metavar="TEXT", help="What to ask.  [default: standard input]")
@click.option(
    "--prompts-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run a batch: one prompt a line, or JSON strings in a .jsonl or .json file.",
)
@click.option("--raw", is_flag=True, help="Do not apply the chat template.")
@click.option(
    "--json-schema",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=lambda context, parameter, path: path and read_schema(path),
    help="Make each answer JSON that is valid under this schema.",
)
@click.option("--regex", metavar="PATTERN", help="Make each answer match this regular expression as a whole.")
@click.option("--choice", "choices", metavar="TEXT", multiple=True, help="Make each answer one of these. Repeatable.")
@answer_options
@template_options
@sampling_options
@click.option("--logprobs", type=int, help="With --json, add log-probabilities and this many alternatives a token.")
@scheduling_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a prompt instead of streaming text.")
@on_all_processes
def run(
    prompt: str | None,
    prompts_file: Path | None,
    raw: bool,
    json_schema: dict[str, Any] | None,
    regex: str | None,
    choices: tuple[str, ...],
    system: str | None,
    max_new_tokens: int | None,
    stops: tuple[str, ...],
    chat_template: str | None,
    chat_template_kwargs: dict[str, Any],
    allow_special_tokens: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate text. It is greedy unless you give a temperature.

    OUT is an artifact, or a model, which is built into the cache first. Either is a folder or a Hub id.
    """
    # All that can be refused without the weights is refused before they load.
    flags = pop_sampling(options)
    sampling = with_options(GREEDY, flags)
    if sampling.logprobs is not None and not as_json:
        raise UsageError("--logprobs are printed only with --json. Add it, or drop --logprobs.")
    if choices and (json_schema is not None or regex is not None):
        raise UsageError("--choice contradicts --json-schema and --regex. Give only one of the three.")
    settings = Question(
        sampling=sampling,
        max_new_tokens=max_new_tokens,
        stop=stops,
        json_schema=json_schema,
        regex=regex,
        choices=choices or None,
    )
    with for_the_owner():
        rule = content_rule(settings)
    prompts = _gather_prompts(prompt, prompts_file)
    options = with_artifact(options)
    builder = QuestionBuilder(
        options["out"], options["weights"], system, chat_template, chat_template_kwargs, allow_special_tokens, settings
    )
    question_of, questions = builder.for_single_prompts(raw), []
    config = GenerationConfig(builder.text_files)
    config.sampling()  # `run` takes none of it, but a malformed value is refused by every command.
    config.stop_strings()
    grammars = None if rule is None else builder.grammars_for(rule)
    for each in prompts:
        with each.named_in_errors():
            questions.append(question_of(each.text))
            builder.check(questions[-1])

    with api.load(**options) as engine, Batch() as batch:
        overridden = [name for name, value in {**flags, "do_sample": flags["temperature"]}.items() if value is not None]
        engine.generation_config.warn_of_unapplied([*overridden, STOP_STRINGS], builder.model.max_seq_len)
        if grammars:
            engine.grammars = grammars  # They take a second to make.
        answerer = Answerer(engine, builder.tokenizer)
        with engine.exclusive(0):  # They start together, so the pool is sized once and the batches repeat.
            for each, question in zip(prompts, questions, strict=True):
                with each.named_in_errors(), for_the_owner():
                    batch.submit(answerer.prepare(question))
            began_at = time.perf_counter()
        for answer in batch.answers:
            _print(batch, answer, as_json)
        logger.info("%s", describe_speed(batch.answers, began_at))
    if grammars and any(answer.finish_reason == "length" for answer in batch.answers):
        logger.warning("An answer was cut off by --max-new-tokens or the context's end, so it may not match.")


def _print(batch: Batch, answer: Answer, as_json: bool) -> None:
    if as_json:
        batch.wait(answer)
    else:
        show(batch.follow(answer))
    print(json.dumps(describe(answer)) if as_json else "", flush=True)


def _gather_prompts(prompt: str | None, prompts_file: Path | None) -> list[Prompt]:
    if prompt is not None and prompts_file is not None:
        raise UsageError("--prompt and --prompts-file contradict each other. Drop one of them.")
    if prompt is not None:
        return [Prompt(prompt)]
    if prompts_file is not None:
        return read_prompts(prompts_file)
    piped = "" if sys.stdin is None or sys.stdin.isatty() else read_standard_input(sys.stdin.buffer.read)
    if not (text := piped.removesuffix("\n")):
        raise UsageError(
            "There is no prompt. Give --prompt TEXT or --prompts-file FILE, or pipe one to standard input."
        )
    return [Prompt(text)]
