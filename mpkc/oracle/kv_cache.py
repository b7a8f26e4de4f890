"""Makes transformers round its keys and values as a KV cache in FP8 does."""

from typing import Any

import torch
import transformers


class Fp8Cache(transformers.DynamicCache):  # type: ignore[misc]
    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        super().__init__(config=config)
        self._is_latent = hasattr(config.get_text_config(), "kv_lora_rank")

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._is_latent:  # The two are then the latent and the rotary key, which mpkc keeps as one vector.
            keys, values = round_to_fp8(torch.cat([keys, values], -1)).split([keys.shape[-1], values.shape[-1]], -1)
        else:
            keys, values = round_to_fp8(keys), round_to_fp8(values)
        return super().update(keys, values, *args, **kwargs)


def round_to_fp8(vectors: torch.Tensor) -> torch.Tensor:
    """Each vector along the last axis gets the power of two that puts its largest element between 128 and 256."""
    x = vectors.bfloat16().float()
    exponents = torch.frexp(x.abs().amax(dim=-1, keepdim=True)).exponent - 1
    scales = torch.exp2(exponents.clamp(-64, 14) - 7.0)
    return ((x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).to(vectors.dtype)
