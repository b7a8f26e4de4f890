from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np
from click.core import ParameterSource

from mpkc import api
from mpkc.cli.options import loading_options
from runtime_loader.artifact.folder import Artifact, open_artifact
from runtime_loader.checkpoint import Checkpoint
from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError, UsageError
from runtime_loader.text.files import TOKENIZER
from runtime_loader.weights.sources import RANDOM

_SAMPLE = (
    "A lighthouse keeper writes down the weather three times a day. On 14 March the wind turned from south-west to "
    "north, the pressure fell to 987 hPa, and by evening no ship could be seen. What should she do next, and why? "
)


@click.command()
@loading_options
@click.option(
    "--tokens", type=click.IntRange(min=1), default=64, show_default=True, help="How many positions to compare."
)
@click.option("--no-logits", is_flag=True, help="Check only the hashes and the schedule.")
def verify(tokens: int, no_logits: bool, **loading: Any) -> None:
    """Check the hashes and prove the schedule of OUT, then compare its logits with transformers."""
    from mpkc.ir.verify_schedule import verify_schedule
    from mpkc.kernels.program import program_names, read_schedule
    from mpkc.pipeline.stored_graph import in_current_format

    for option in ("weights", "tokens"):
        if no_logits and click.get_current_context().get_parameter_source(option) is ParameterSource.COMMANDLINE:
            raise UsageError(f"--{option} is for comparing logits, which --no-logits leaves out. Drop one of them.")
    if loading["weights"] == RANDOM:
        raise UsageError("transformers cannot load --weights random. Give a checkpoint, or use --no-logits instead.")
    artifact = open_artifact(loading["out"])
    artifact.check_files(hash_weights=True)
    click.echo(f"Hashes: all {len(artifact.manifest.files)} files agree with the manifest")
    for view in (host for each in in_current_format(artifact).for_each_target() for host in each.for_each_host()):
        shared_bytes = {entry.name: entry.shared_bytes for entry in view.manifest.kernel.all_entry_points}
        for schedule in (read_schedule(view, name) for name in program_names(view)):
            verify_schedule(schedule, shared_bytes[schedule.entry_point])
    click.echo("Schedule: no deadlock, no race, every output written once")
    if reason := "--no-logits" if no_logits else _why_not_logits(artifact, loading["weights"]):
        click.echo(f"Logits: not compared ({reason})")
    else:
        _compare_logits(tokens, loading)


def _why_not_logits(artifact: Artifact, weights: str | None) -> str | None:
    if artifact.manifest.model is None:
        return "it is not a language model"
    if artifact.manifest.kernel.other_hosts:
        return "it needs several hosts"
    if not (weights or artifact.manifest.source or artifact.manifest.bundles_weights):
        return "it was built from a preset: give --weights"
    if find_spec("torch") and find_spec("transformers"):
        return None
    if weights:
        raise MpkcError("Comparing logits on --weights needs torch and transformers. Install mpkc with [verify].")
    return "that needs mpkc's extra [verify]"


def _compare_logits(count: int, loading: dict[str, Any]) -> None:
    with api.load(**loading) as engine:
        token_ids = _sample_tokens(engine, count)
        (logits, routes), checkpoint = _logits_and_routes(engine, token_ids), engine.weights.tensors
    from mpkc.oracle import run_reference

    assert checkpoint is not None
    kernel = engine.artifact.manifest.kernel
    comparison = run_reference(
        _local_folder(checkpoint), token_ids, origins=kernel.origins(), routes=routes, fp8_cache=kernel.has_fp8_cache
    ).compare(logits)
    click.echo(f"Logits: {len(token_ids)} positions on {engine.backend.name}, {comparison}")
    if not comparison.matches:
        raise MpkcError("The logits differ from those of transformers. Do not ship this artifact; please report it.")


def _logits_and_routes(engine: Engine, token_ids: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
    if not engine.artifact.manifest.kernel.entry_point("single").routes:
        return engine.logits(token_ids), None
    logits, routes = [], []
    with engine.exclusive(len(token_ids)) as loan:
        state = loan.sequence()
        for _ in token_ids:
            ((outcome,),) = loan.run([state.span(token_ids, outputs=1)], logits=True)
            state.advance(token_ids, outcome.fed)
            assert outcome.logits is not None
            logits.append(outcome.logits)
            routes.append(engine.backend.last_routes())
    return np.concatenate(logits), np.concatenate(routes, axis=1)


def _sample_tokens(engine: Engine, count: int) -> list[int]:
    model = engine.artifact.manifest.model
    assert model is not None
    count = min(count, model.max_seq_len)
    if engine.weights.text.read_bytes(TOKENIZER) is None:
        return [int(token) for token in np.random.default_rng(0).integers(model.vocab_size, size=count)]
    return engine.tokenizer.encode_raw(_SAMPLE * (count // 32 + 1))[:count]


def _local_folder(checkpoint: Checkpoint) -> Path:
    name, path = next(iter(checkpoint.weight_files().items()))
    return path.parents[name.count("/")]
