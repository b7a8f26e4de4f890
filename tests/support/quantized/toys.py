"""Quantized toys in each container. `test_quantized.py` holds this packer against the libraries' own samples."""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.graph_interpreter import read_tensors

SAMPLES = Path(__file__).parent
VARIANTS = sorted(path.stem for path in SAMPLES.glob("*.safetensors"))
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


def config_of(variant):
    with safe_open(SAMPLES / f"{variant}.safetensors", "np") as sample:
        return json.loads(sample.metadata()["quantization_config"])


def _words(codes, axis, order=range(8)):
    """Eight codes along an axis in each word."""
    codes = np.moveaxis(codes, axis, -1).astype(np.uint32)
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).reshape(len(codes), -1, 8)
    return np.moveaxis(sum(codes[..., column] << 4 * nibble for nibble, column in enumerate(order)), -1, axis).view(
        np.int32
    )


def pack_int4(config, codes, zeros, scales, groups):
    """All with the outputs first."""
    if config["quant_method"] == "awq":
        return {
            "qweight": _words(codes.T, 1, _AWQ_COLUMNS),
            "qzeros": _words(zeros.T, 1, _AWQ_COLUMNS),
            "scales": scales.T,
        }
    if config["quant_method"] == "gptq":
        shift = 0 if config.get("checkpoint_format") == "gptq_v2" else 0x11111111
        stored = (_words(zeros.T, 1).view(np.uint32) - np.uint32(shift)).view(np.int32)
        return {"qweight": _words(codes.T, 0), "qzeros": stored, "scales": scales.T, "g_idx": groups.astype(np.int32)}
    tensors = {"weight_packed": _words(codes, 1), "weight_scale": scales, "weight_shape": np.array(codes.shape)}
    return tensors if _settings(config)["symmetric"] else tensors | {"weight_zero_point": _words(zeros, 0)}


def _settings(config):
    if "config_groups" in config:
        return next(iter(config["config_groups"].values()))["weights"]
    return config | {"symmetric": config.get("sym", False), "block_structure": config.get("weight_block_size")}


def _random_nvfp4(config, shape, std, rng):
    """Its global scale has no more bits than the kernel keeps."""
    codes, global_scale = rng.integers(0, 16, shape, np.uint8), np.float32(np.float16(std * rng.uniform(1, 2)) / 512)
    scales = rng.uniform(30, 200, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
    each = (scales.astype(np.float32) * global_scale).astype(ml_dtypes.bfloat16).astype(np.float32).repeat(16, 1)
    packed, values = codes[:, ::2] | codes[:, 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * each
    if config["quant_method"] == "modelopt":
        return {"weight": packed, "weight_scale": scales, "weight_scale_2": global_scale}, values
    return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": 1 / global_scale}, values


def _random_matrix(config, shape, std, rng, shuffle):
    """The stored tensors, and the values that they stand for."""
    (outputs, inputs), settings = shape, {"strategy": "tensor"} | _settings(config)
    if settings.get("group_size") == 16:
        return _random_nvfp4(config, shape, std, rng)
    if config["quant_method"] == "fp8" or settings.get("type") == "float":
        rows, columns = settings.get("block_structure") or (outputs if settings["strategy"] == "tensor" else 1, inputs)
        scales = (rng.uniform(0.5, 1.5, (-(-outputs // rows), -(-inputs // columns))) * std / 100).astype(np.float32)
        codes = np.clip(rng.normal(0, 100, shape), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        codes[0, :3] = 2.0**-9, -448, -0.0
        each = scales.astype(ml_dtypes.bfloat16).repeat(rows, 0).repeat(columns, 1)[:outputs, :inputs]
        name = "weight_scale_inv" if config["quant_method"] == "fp8" else "weight_scale"
        return {"weight": codes, name: scales}, codes.astype(np.float32) * each.astype(np.float32)
    groups = np.arange(inputs) // (size if (size := settings.get("group_size") or -1) > 0 else inputs)
    groups = shuffle(groups) if config.get("desc_act") else groups
    scales = (rng.uniform(0.5, 1.5, (outputs, groups.max() + 1)) * std / 4).astype(np.float16)
    zeros = np.full(scales.shape, 8) if settings["symmetric"] else rng.integers(5, 11, scales.shape)
    zeros[:2, 0] = zeros[:2, 0] if settings["symmetric"] else (0, 15)
    codes = rng.integers(0, 16, shape)
    values = (codes - zeros[:, groups]) * scales.astype(ml_dtypes.bfloat16).astype(np.float32)[:, groups]
    return pack_int4(config, codes, zeros, scales, groups), values


def quantize_toy(twin, folder, variant, is_chosen=lambda name: ".layers." in name, **changes):
    """Writes a quantized checkpoint to `folder`, and gives `twin`, a plain toy, the values that it stands for.

    `is_chosen` may also answer with another variant for a tensor.
    """
    config, rng = config_of(variant) | changes, np.random.default_rng(0)
    plain, stored = dict(read_tensors(twin)), {}
    for name, tensor in plain.items():
        if tensor.ndim != 2 or not (choice := is_chosen(name)):
            stored[name] = tensor
            continue
        # Matrices of one input get one order, as they do from a real calibration.
        module = name.removesuffix(".weight")
        seed = zlib.crc32(f"{module.rpartition('.')[0]} {'o_proj' in name} {'down_proj' in name}".encode())
        own, std = config_of(choice) if choice in VARIANTS else config, tensor.astype(np.float32).std()
        tensors, values = _random_matrix(own, tensor.shape, std, rng, np.random.default_rng(seed).permutation)
        stored |= {f"{module}.{part}": np.ascontiguousarray(each) for part, each in tensors.items()}
        plain[name] = values.astype(np.float32).astype(ml_dtypes.bfloat16)
    return _save(twin, plain, folder, stored, config)


def random_mxfp4(shape, std, rng):
    """Blocks and scales for [experts, outputs, inputs], and what transformers makes of them, with the inputs first."""
    groups = (*shape[:2], shape[2] // 32)
    blocks = rng.integers(0, 256, (*groups, 16), np.uint8)
    scales = rng.integers(0, 3, groups, np.uint8) + np.uint8(124 + round(np.log2(std)))
    values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales))
    return blocks, scales, values.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def quantize_experts_to_mxfp4(twin, folder, inputs_first=True):
    """Like `quantize_toy`, for fused experts as gpt-oss has them. `inputs_first` says how they lie in `twin`."""
    plain, stored, rng = read_tensors(twin), {}, np.random.default_rng(0)
    axes = (0, 2, 1) if inputs_first else (0, 1, 2)
    for name, tensor in plain.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape, std = tensor.transpose(axes).shape, tensor[0].astype(np.float32).std()
            stored[f"{name}_blocks"], stored[f"{name}_scales"], values = random_mxfp4(shape, std, rng)
            plain[name] = np.ascontiguousarray(values.swapaxes(1, 2).transpose(axes))
        else:
            stored[name] = tensor
    return _save(twin, plain, folder, stored, MXFP4)


def _save(twin, plain, folder, stored, config):
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    model_config = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(model_config | {"quantization_config": config}))
    return folder
