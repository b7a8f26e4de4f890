import importlib.util
import re
from dataclasses import fields
from typing import Any

import click

from mpkc import api
from mpkc.cli.options import (
    loading_options,
    lora_option,
    scheduling_options,
    template_options,
    with_artifact,
    without_fallback,
)
from mpkc.cli.processes import on_all_processes
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.server import Settings

_EXTRA_MODULES = ("fastapi", "prometheus_client", "uvicorn")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?")


def _as_browsers_send(text: str) -> str:
    """Origins are compared as text, so another spelling would allow nobody, in silence."""
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise click.BadParameter(f"{text!r} is no origin. Give a scheme and an ASCII host, as in https://chat.example.")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


@click.command(context_settings={"show_default": True})
@loading_options
@lora_option
@click.option("--host", default=Settings.host, help="0.0.0.0 listens on every address.")
@click.option("--port", type=click.IntRange(0, 65535), default=Settings.port, help="0 takes a free one.")
@click.option("--served-model-name", metavar="NAME", help="What clients call the model.  [default: the name in OUT]")
@click.option(
    "--api-key", metavar="KEY", envvar="MPKC_API_KEY", show_envvar=True, help="Clients must send it, if given."
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=0),
    default=Settings.max_queue,
    help="Requests that may wait beyond a full batch. More get 429.",
)
@click.option("--max-body-bytes", type=click.IntRange(min=1), default=Settings.max_body_bytes, help="More get 413.")
@click.option(
    "--idle-seconds",
    type=click.FloatRange(1, 86_400),
    default=Settings.idle_seconds,
    help="How long a client may take to send a request's headers, to send its body, or to read an answer.",
)
@click.option(
    "--cors-origin",
    "cors_origins",
    metavar="ORIGIN",
    multiple=True,
    callback=lambda _context, _parameter, origins: tuple(map(_as_browsers_send, origins)),
    help="Let web pages of this origin call the server, such as https://chat.example, or * for all. Repeatable.",
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(min=0),
    default=Settings.drain_seconds,
    help="How long requests may go on after SIGTERM.",
)
@click.option("--allow-special-tokens", is_flag=True, help="Let text in messages spell special tokens.")
@scheduling_options
@template_options
@on_all_processes
def serve(**options: Any) -> None:
    """Serve a model over HTTP, with the APIs of OpenAI, Anthropic and Ollama.

    OUT is an artifact, or a model, which is built into the cache first. Either is a folder or a Hub id.
    """
    settings = Settings(**{field.name: options.pop(field.name) for field in fields(Settings)})
    if settings.api_key is not None and not settings.api_key.strip():
        raise UsageError("--api-key is empty. Give a key, or leave the flag out to accept every client.")
    if not settings.host:
        raise UsageError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for all of them.")
    if missing := [module for module in _EXTRA_MODULES if importlib.util.find_spec(module) is None]:
        raise MpkcError(f"Serving needs {', '.join(missing)}. Install mpkc with the extra [serve].")
    options = with_artifact(options)
    open_artifact(options["out"]).require("generate")

    from runtime_loader.server import lifecycle

    lifecycle.serve(lambda: api.load(**without_fallback(options)), settings)
