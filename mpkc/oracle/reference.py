"""Runs transformers, held to an engine's choices of experts if it has any."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from mpkc.oracle.comparison import Reference, position_errors
from mpkc.oracle.copies import dequantized, in_plain_utf8
from mpkc.oracle.kv_cache import Fp8Cache
from mpkc.oracle.routing import Ranking, Routes, impose_routes, routing_gap
from runtime_loader.errors import MpkcError
from runtime_loader.scheduling.backend import Floats
from runtime_loader.weights.origins import Origin

_NOT_FOR_SDPA = ("gemma2", "gpt_oss")
"""SDPA has neither a soft cap nor sinks."""


def run_reference(
    folder: Path | str,
    token_ids: Sequence[int],
    device: str = "cpu",
    origins: Sequence[Origin] = (),
    routes: Routes | None = None,
    fp8_cache: bool = False,
) -> Reference:
    """`origins` are those of the engine's weights. They matter only if some are quantized.

    With `routes`, both runs use those experts: a near-tie that falls the other way would swamp every other error.
    """
    origins = [source for origin in origins for source in origin.sources]
    folder, is_quantized = Path(folder).absolute(), any(origin.scheme for origin in origins)
    with _quiet_and_without_tf32(), dequantized(folder, origins) if is_quantized else in_plain_utf8(folder) as plain:
        exact, rankings = _run(plain, token_ids, torch.float32, device, routes, fp8_cache)
        rounded, rounded_rankings = _run(plain, token_ids, torch.bfloat16, device, routes, fp8_cache)
    gap = 0.0 if routes is None else max(map(routing_gap, rankings, rounded_rankings, routes))
    return Reference(exact, position_errors(rounded, exact), gap)


def _run(
    folder: Path, token_ids: Sequence[int], dtype: torch.dtype, device: str, routes: Routes | None, fp8_cache: bool
) -> tuple[Floats, list[Ranking]]:
    """The logits, and with `routes` the ranking of each router."""
    # Each type is loaded afresh, because casting a loaded model would round its RoPE frequencies too.
    model = _load(folder, dtype)
    rankings = [] if routes is None else impose_routes(model, routes)
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # Its earlier name.
    caching = {keyword: Fp8Cache(model.config)} if fp8_cache else {}
    try:
        with torch.no_grad():
            for matrix in (parameter for parameter in model.parameters() if parameter.ndim > 1):
                matrix.data = matrix.bfloat16().to(device).to(dtype)
            output = model.to(device)(torch.tensor([list(token_ids)], device=device), use_cache=fp8_cache, **caching)
    except torch.OutOfMemoryError as error:
        raise MpkcError(f"the reference model does not fit on {device} in {dtype}. Run it on the CPU.") from error
    return output.logits[0].float().cpu().numpy(), rankings


def _load(folder: Path, dtype: torch.dtype) -> torch.nn.Module:
    # Left open, transformers or config.json could pick a kernel to fetch from the Hub.
    config = json.loads((folder / "config.json").read_bytes())
    is_multimodal = config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto_model = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    try:
        return auto_model.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager" if config.get("model_type") in _NOT_FOR_SDPA else "sdpa",
            local_files_only=True,
            trust_remote_code=False,
            use_kernels=False,
            use_safetensors=True,
        )
    except Exception as error:  # Its config checks raise types that share no narrower base.
        raise MpkcError(
            f"transformers cannot load the model as the reference. Use a checkpoint that it accepts. It says: {error}"
        ) from error


@contextmanager
def _quiet_and_without_tf32() -> Iterator[None]:
    log = transformers.logging
    verbosity, had_progress_bar = log.get_verbosity(), log.is_progress_bar_enabled()
    precision = torch.get_float32_matmul_precision()
    log.set_verbosity_error()
    log.disable_progress_bar()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        log.set_verbosity(verbosity)
        if had_progress_bar:
            log.enable_progress_bar()
