"""Makes transformers round its keys and values as a KV cache in FP8 does."""

import torch


def round_to_fp8(vectors: torch.Tensor) -> torch.Tensor:
    """Each vector along the last axis gets the power of two that puts its largest element between 128 and 256."""
    x = vectors.bfloat16().float()
    exponents = torch.frexp(x.abs().amax(dim=-1, keepdim=True)).exponent - 1
    scales = torch.exp2(exponents.clamp(-64, 14) - 7.0)
    return ((x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).to(vectors.dtype)
