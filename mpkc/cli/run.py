import json
import sys
from pathlib import Path
from typing import Any

import click

from mpkc import api
from mpkc.cli.answers import Answerer
from mpkc.cli.options import (
    answer_options,
    loading_options,
    pop_sampling,
    sampling_options,
    scheduling_options,
    template_options,
)
from mpkc.cli.prompt_files import Prompt, read_prompts, read_standard_input
from mpkc.cli.prompts import PromptBuilder
from runtime_loader.errors import UsageError
from runtime_loader.text.generation_config import GREEDY, STOP_STRINGS, GenerationConfig, with_options
from runtime_loader.text.prompts import check_prompt


@click.command()
@loading_options
@click.option("--prompt", metavar="TEXT", help="What to ask.  [default: standard input]")
@click.option(
    "--prompts-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run a batch: one prompt a line, or JSON strings in a .jsonl or .json file.",
)
@click.option("--raw", is_flag=True, help="Do not apply the chat template.")
@answer_options
@template_options
@sampling_options
@click.option("--logprobs", type=int, help="With --json, add log-probabilities and this many alternatives a token.")
@scheduling_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a prompt instead of streaming text.")
def run(
    prompt: str | None,
    prompts_file: Path | None,
    raw: bool,
    system: str | None,
    max_new_tokens: int | None,
    stops: tuple[str, ...],
    chat_template: str | None,
    chat_template_kwargs: dict[str, Any],
    allow_special_tokens: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate text with the artifact in OUT. It is greedy unless you give a temperature."""
    # All that can be refused without the weights is refused before they load.
    flags = pop_sampling(options)
    sampling = with_options(GREEDY, flags)
    if sampling.logprobs is not None and not as_json:
        raise UsageError("--logprobs are printed only with --json. Add it, or drop --logprobs.")
    builder = PromptBuilder(
        options["out"], options["weights"], system, chat_template, chat_template_kwargs, allow_special_tokens
    )
    encode, tokenizer, is_raw = builder.for_single_prompts(raw)
    config = GenerationConfig(builder.text_files)
    config.sampling()  # `run` takes none of it, but a malformed value is refused by every command.
    stops += config.stop_strings()
    prompts, encoded = _gather_prompts(prompt, prompts_file), []
    for each in prompts:
        with each.named_in_errors():
            encoded.append(check_prompt(builder.model, encode(each.text), new_tokens=1))

    with api.load(**options) as engine:
        overridden = [name for name, value in {**flags, "do_sample": flags["temperature"]}.items() if value is not None]
        engine.generation_config.warn_of_unapplied([*overridden, STOP_STRINGS], builder.model.max_seq_len)
        answerer, answers = Answerer(engine, tokenizer, is_raw, max_new_tokens, sampling, stops), []
        with engine.exclusive(0):  # They start together, so the pool is sized once and the batches repeat.
            for each, prompt_ids in zip(prompts, encoded, strict=True):
                with each.named_in_errors():
                    answers.append(answerer.ask(prompt_ids))
        for answer in answers:
            for chunk in answerer.follow(answer):
                if not as_json:
                    print(chunk, end="", flush=True)
            print(json.dumps(answer.describe()) if as_json else "", flush=True)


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
