"""The arguments that several commands share."""

import json
import reprlib
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from mpkc.api import DEVICES, locate_artifact
from mpkc.cli.prompt_files import decode_text
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.scheduling.speculation_policy import MODES

Command = TypeVar("Command", bound=Callable[..., None])

_EXAMPLE_KWARGS = """'{"enable_thinking": false}'"""


def numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of whole numbers separated by commas.") from None


def loading_options(command: Command) -> Command:
    """The command gets these options as the keywords of `mpkc.load`."""
    return _decorate(
        command,
        click.argument("out"),
        click.option("--weights", metavar="MODEL|random", help="A checkpoint of the same shape, or seeded noise."),
        click.option(
            "--device", type=click.Choice(DEVICES), default="auto", show_default=True, help="cpu is the emulator."
        ),
        click.option("--devices", callback=numbers, metavar="N,...", help="The GPU of each rank.  [default: 0,1,...]"),
    )


def lora_option(command: Command) -> Command:
    meaning = "A PEFT adapter, as a folder or a Hub id, to merge into the weights as they load."
    return click.option("--lora", metavar="ADAPTER", help=meaning)(command)


def with_artifact(loading: dict[str, Any]) -> dict[str, Any]:
    """Replaces a model or a Hub id with an artifact's folder, so that it is looked up and built only once."""
    arguments = (loading[name] for name in ("out", "weights", "devices", "max_batch", "comm"))
    return loading | {"out": locate_artifact(*arguments)}


def without_fallback(loading: dict[str, Any]) -> dict[str, Any]:
    """Makes `--device auto` mean the GPU: nobody wants to serve or measure with the emulator by accident."""
    return loading | {"device": "cuda"} if loading["device"] == "auto" else loading


def scheduling_options(command: Command) -> Command:
    """The command gets these options as the keywords of `mpkc.load`."""
    return _decorate(
        command,
        click.option("--max-batch", type=int, help="Requests that run at once.  [default: what OUT was built for]"),
        click.option(
            "--prefill-chunk",
            type=int,
            help="The most prompt tokens in one step.  [default: 512 while others decode, else the widest]",
        ),
        click.option(
            "--no-prefix-reuse",
            "prefix_reuse",
            is_flag=True,
            callback=lambda context, parameter, is_set: not is_set,
            help="Do not share KV pages among requests that begin alike.",
        ),
        click.option("--kv-cache-tokens", type=int, help="The size of the KV pool.  [default: chosen and printed]"),
        speculate_option,
    )


def speculate_option(command: Command) -> Command:
    meaning = "When the artifact's drafter runs. auto drafts only while that saves time."
    return click.option("--speculate", type=click.Choice(MODES), default="auto", show_default=True, help=meaning)(
        command
    )


def template_options(command: Command) -> Command:
    """The command gets `chat_template`, the file's text or None, and `chat_template_kwargs`, a dict."""
    return _decorate(
        command,
        click.option(
            "--chat-template",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            callback=_template_text,
            help="A Jinja file, in place of the model's chat template.",
        ),
        click.option(
            "--chat-template-kwargs",
            metavar="JSON",
            callback=_template_variables,
            help=f"Variables for the chat template, such as {_EXAMPLE_KWARGS}.",
        ),
    )


def sampling_options(command: Command) -> Command:
    """The command gets these options under the names of `Sampling`'s fields, or None. `pop_sampling` collects them."""
    return _decorate(
        command,
        click.option("--temperature", type=float, help="0 is greedy."),
        click.option("--top-k", type=int, help="Keep this many of the likeliest tokens. 0 keeps all."),
        click.option("--top-p", type=float, help="Keep the likeliest tokens that add up to this probability."),
        click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest one's probability."),
        click.option("--repetition-penalty", type=float, help="Above 1, discourages tokens of the prompt and output."),
        click.option("--presence-penalty", type=float, help="Subtracted from the logit of a token in the output."),
        click.option("--frequency-penalty", type=float, help="Subtracted for each time that a token is in the output."),
        click.option("--seed", type=int, help="Makes sampling repeat."),
    )


def answer_options(command: Command) -> Command:
    return _decorate(
        command,
        click.option("--system", metavar="TEXT", help="A system message."),
        click.option(
            "--max-new-tokens", type=click.IntRange(min=1), help="[default: up to an end token or the context's end]"
        ),
        click.option(
            "--stop",
            "stops",
            metavar="TEXT",
            multiple=True,
            callback=_stop_strings,
            help="End an answer before this text. Repeatable.",
        ),
        click.option("--allow-special-tokens", is_flag=True, help="Let text in messages spell special tokens."),
    )


def pop_sampling(options: dict[str, Any]) -> dict[str, Any]:
    return {field.name: options.pop(field.name, None) for field in fields(Sampling)}


def _decorate(command: Command, *decorators: Callable[[Command], Command]) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def _stop_strings(context: click.Context, parameter: click.Parameter, stops: tuple[str, ...]) -> tuple[str, ...]:
    if "" in stops:
        raise click.BadParameter("An empty one would end every answer at once. Leave it out.")
    return stops


def _template_text(context: click.Context, parameter: click.Parameter, path: Path | None) -> str | None:
    if path is None:
        return None
    if not (text := decode_text(path.read_bytes(), repr(str(path)))).strip():
        raise click.BadParameter(f"{str(path)!r} is empty. Give a file with a Jinja template.")
    return text


def _template_variables(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        variables = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise click.BadParameter(f"{reprlib.repr(text)} is not a JSON object. Write it like {_EXAMPLE_KWARGS}.")
    if "messages" in variables:
        raise click.BadParameter("`messages` is the conversation itself. Leave it out.")
    return variables
