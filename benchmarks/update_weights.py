"""Times `engine.update_weights` of all weights from torch tensors on the GPU. It needs torch and transformers.

\b
    mpkc build qwen3-8b --config-only -o out
    python -m benchmarks.update_weights out

The engine starts with random weights, and gets those of a model that transformers has initialized: in BF16, and then in
FP32. After each, its logits are compared with that model's. The GPU must hold the engine's weights and 4 bytes more for
each. Experts can fail the comparison at a near-tie of their router.
"""

import json
import logging
import sys
import time
from pathlib import Path

import click
import torch
import transformers

import mpkc
from mpkc.oracle.comparison import Reference, position_errors
from mpkc.targets.target import presets
from runtime_loader.engine import Engine
from runtime_loader.scheduling.backend import Floats

_TOKENS = list(range(3, 200, 13))
_REPEATS = 3
_DEVIATION = 0.02


@click.command(help=__doc__)
@click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
def main(out: Path, device: str) -> None:
    logger = logging.getLogger("mpkc")
    with mpkc.load(out, device, "random") as engine:
        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.setLevel(logging.DEBUG)  # An update logs the time of each of its phases.
        model = _new_model(engine, device)
        before, rounded = engine.logits(_TOKENS), _logits_of(model)
        after_bf16 = _time_updates(engine, model)
        click.echo("With every sign changed, so that the next update has something to undo:")
        engine.update_weights(_negated(model).named_parameters())
        after_fp32 = _time_updates(engine, _negated(model).float())
        exact = _logits_of(model)
    reference = Reference(exact, position_errors(rounded, exact))
    for name, logits in (("Before", before), ("After BF16", after_bf16), ("After FP32", after_fp32)):
        click.echo(f"{name}: {reference.compare(logits)}")
    if not reference.compare(after_bf16).matches or after_fp32.tobytes() != after_bf16.tobytes():
        raise click.ClickException("The engine does not have the model's weights.")


def _new_model(engine: Engine, device: str) -> torch.nn.Module:
    """Every weight gets noise, since transformers starts all norms at the same value."""
    config = engine.weights.text.read_json("config.json") or json.loads(presets()[engine.model.name].read_bytes())
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector += _DEVIATION * torch.randn_like(vector)
    return model.eval()


def _negated(model: torch.nn.Module) -> torch.nn.Module:
    for weight in model.parameters():
        weight.data.neg_()
    return model


def _logits_of(model: torch.nn.Module) -> Floats:
    with torch.no_grad():
        output = model(torch.tensor([_TOKENS], device=next(model.parameters()).device), use_cache=False)
    logits: Floats = output.logits[0].float().cpu().numpy()
    return logits


def _time_updates(engine: Engine, model: torch.nn.Module) -> Floats:
    """Returns the engine's logits afterwards."""
    weights = dict(model.named_parameters())
    size, dtype = sum(weight.nbytes for weight in weights.values()), next(model.parameters()).dtype
    for _ in range(_REPEATS):
        start = time.perf_counter()
        engine.update_weights(weights)
        seconds = time.perf_counter() - start
        click.echo(f"{seconds:.3f} s for {len(weights)} tensors of {dtype}, {size / 1e9:.2f} GB\n")
    return engine.logits(_TOKENS)


if __name__ == "__main__":
    main()
