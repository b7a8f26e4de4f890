"""Writes the golden samples of quantized linear layers, each packed and dequantized by its format's own library.

With torch 2.13.0 and transformers 5.27.1 installed (without --no-deps, pip would fetch a CUDA build of torch):

    pip install --no-deps --no-build-isolation --target LIBS autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 \
        compressed-tensors==0.21.0 accelerate==1.16.0 device-smi==0.5.7 logbar==0.4.15 loguru==0.8.0 psutil==7.2.2 \
        pypcre==0.6.4 threadpoolctl==3.8.0 nvidia-modelopt==0.49.0 omegaconf pulp nvidia-ml-py scipy
    PYTHONPATH=LIBS python -m tests.support.quantized.make [VARIANT...]

A sample holds a module called `layer` as a checkpoint would, and `expected`: the library's [outputs, inputs] matrix,
or its rows `expected_rows`. The library rounds that to the type of the scales. The metadata has `library` and
`quantization_config`, the JSON that goes into config.json.
"""

import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import transformers
from safetensors.torch import save_file

OUTPUTS, INPUTS = 32, 256
PACKAGES = ("awq", "awq.models", "auto_gptq", "auto_gptq.modeling", "gptqmodel", "gptqmodel.models")


def prepare_imports():
    """Lets the packing modules load without the packages' __init__ files, which import every model and dependency."""
    for name in PACKAGES:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["gptqmodel"].DEBUG_ON = False
    # auto-gptq's config class shares a file with its model loader, whose imports need datasets and an old transformers.
    for name in ("perplexity_utils", "data_utils"):
        sys.modules[f"auto_gptq.utils.{name}"] = Mock()
    for module, names in {
        "transformers.modeling_utils": ["no_init_weights"],
        "transformers.utils.hub": ["CommitOperationAdd", "create_commit", "create_repo"],
    }.items():
        for name in names:
            vars(importlib.import_module(module)).setdefault(name, None)


def linear_of(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def int4_layer(group_size, zero_points=range(16), shuffled=False):
    """A float16 layer on a 4-bit grid, its scales and zero points [outputs, groups], and the group of each input."""
    size = INPUTS if group_size == -1 else group_size
    shape = (OUTPUTS, INPUTS // size)
    groups = (torch.randperm(INPUTS) if shuffled else torch.arange(INPUTS)) // size
    scales = torch.empty(shape).uniform_(0.002, 0.02).half()
    zeros = torch.tensor(zero_points)[torch.randperm(scales.numel()) % len(zero_points)].reshape(shape).half()
    weight = (torch.randint(16, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    return linear_of(weight), scales, zeros, groups.int()


def uneven_weight(outputs, inputs):
    """Bfloat16 weights whose range differs from row to row and from one 128 x 128 block to the next."""
    blocks = 1 + torch.arange(outputs)[:, None] // 128 * 3 + torch.arange(inputs) // 128
    return (torch.randn(outputs, inputs) * torch.empty(outputs, 1).uniform_(0.01, 0.03) * blocks).bfloat16()


def awq(group_size):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = int4_layer(group_size)
    layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group_size).T
    assert torch.equal(expected, linear.weight)
    return "autoawq", AwqConfig(q_group_size=group_size).to_transformers_dict(), layer.state_dict(), expected


def auto_gptq(group_size, sym=False, desc_act=False):
    from auto_gptq.modeling._base import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    # This packer can't store a zero point of 0: its -1 overwrites the higher nibbles of the word.
    linear, scales, zeros, groups = int4_layer(group_size, [8] if sym else range(1, 16), shuffled=desc_act)
    layer = QuantLinear(4, group_size, INPUTS, OUTPUTS, bias=False)
    layer.pack(linear, scales, zeros, groups)
    expected = layer(torch.eye(INPUTS).half()).T
    assert torch.equal(expected, linear.weight)
    config = BaseQuantizeConfig(bits=4, group_size=group_size, sym=sym, desc_act=desc_act)
    return "auto-gptq", config.to_dict(), layer.state_dict(), expected


def gptqmodel(group_size, checkpoint_format):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    settings = {"bits": 4, "group_size": group_size, "sym": False, "desc_act": False}
    config = QuantizeConfig(**settings, format=checkpoint_format, offload_to_disk=False)
    linear, scales, zeros, groups = int4_layer(group_size)
    layer = TorchLinear(**settings, in_features=INPUTS, out_features=OUTPUTS)
    layer.pack_original(linear, scales, zeros, groups)
    if checkpoint_format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    if checkpoint_format == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
    expected = layer.dequantize_weight().T
    assert torch.equal(expected, linear.weight)
    return "gptqmodel", config.to_dict(), tensors, expected


def compressed_tensors(preset, shape=(OUTPUTS, INPUTS), **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    weight = uneven_weight(*shape) if args.symmetric else int4_layer(args.group_size)[0].weight.bfloat16()
    model = torch.nn.ModuleDict({"layer": linear_of(weight), "lm_head": torch.nn.Linear(8, 8)})
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))

    # Calibration belongs to llm-compressor; a tile's minimum and maximum stand in for its observer.
    tiles = {"tensor": shape, "channel": (1, shape[1]), "block": args.block_structure}
    highest = partial(
        torch.nn.functional.max_pool2d, kernel_size=tiles.get(args.strategy, (1, args.group_size)), ceil_mode=True
    )
    global_scale = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(-highest(-weight[None])[0], highest(weight[None])[0], args, global_scale)
    values = {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": global_scale}
    for name, value in (values | dict.fromkeys(["input_scale", "input_global_scale"], torch.tensor(0.03))).items():
        if (parameter := getattr(model.layer, name, None)) is not None:
            parameter.data.copy_(value.reshape(parameter.shape))

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.layer.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    return "compressed-tensors", config, tensors, model.layer.weight.float()


def fp8_block():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    tensors = Fp8Quantize(quantizer).convert({"weight": uneven_weight(256, 256)})
    expected = Fp8Dequantize(quantizer).convert(tensors)["weight"]
    return "transformers", quantizer.quantization_config.to_dict(), tensors, expected


def modelopt(preset, shape=(OUTPUTS, INPUTS)):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import from_quantized_weight, get_quant_config, get_quantization_format
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight = uneven_weight(*shape)
    weight[1, :32] *= 2.0**-16  # NVFP4 gives these groups subnormal scales.
    model = torch.nn.ModuleDict({"layer": linear_of(weight), "lm_head": linear_of(uneven_weight(8, 128))})
    mtq.quantize(model, getattr(mtq, preset), lambda _: model.layer(torch.randn(4, shape[1]).bfloat16()))
    config, kind = convert_hf_quant_config_format(get_quant_config(model)), get_quantization_format(model.layer)
    _export_quantized_weight(model.layer, torch.bfloat16)
    tensors = {name: tensor for name, tensor in model.layer.state_dict().items() if "quantizer" not in name}
    codes, scales = tensors["weight"], tensors["weight_scale"]
    if kind == "nvfp4":
        arguments = {"scale": scales, "double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
        expected = NVFP4QTensor(shape, torch.float32, codes).dequantize(**arguments)
    elif kind == "fp8_pb_wo":
        expected = FP8QTensor(shape, torch.float32, codes).dequantize(
            scale=scales.squeeze(), block_sizes={-1: 128, -2: 128}
        )
    else:
        expected = from_quantized_weight(codes, scales, kind, torch.float32)
    return "nvidia-modelopt", config, tensors, expected


VARIANTS = {
    "awq": partial(awq, 128),
    "awq-32": partial(awq, 32),
    "gptq": partial(auto_gptq, 128),
    "gptq-symmetric-channel": partial(auto_gptq, -1, sym=True),
    "gptq-act-order": partial(auto_gptq, 64, desc_act=True),
    "gptq-v2": partial(gptqmodel, 64, "gptq_v2"),
    "gptq-zero-wrap": partial(gptqmodel, 128, "gptq"),  # A zero point of 0 borrows from the next nibble.
    "ct-int4": partial(compressed_tensors, "W4A16"),
    "ct-int4-asymmetric": partial(compressed_tensors, "W4A16_ASYM"),
    "ct-int4-channel": partial(compressed_tensors, "W4A16", strategy="channel", group_size=None),
    "ct-fp8-channel": partial(compressed_tensors, "FP8_DYNAMIC"),
    "ct-fp8-tensor": partial(compressed_tensors, "FP8"),
    "ct-fp8-block": partial(compressed_tensors, "FP8_BLOCK", (160, 320)),  # The last blocks are partial both ways.
    "ct-nvfp4": partial(compressed_tensors, "NVFP4"),
    "fp8-block": fp8_block,
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-block": partial(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", (256, 256)),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
}


def main():
    chosen = sys.argv[1:] or VARIANTS
    if any(variant.startswith(("awq", "gptq")) for variant in chosen):
        prepare_imports()
    for variant in chosen:
        torch.manual_seed(0)
        library, config, tensors, expected = VARIANTS[variant]()
        tensors = {f"layer.{name}": tensor for name, tensor in tensors.items()} | {"expected": expected}
        if len(expected) > OUTPUTS:
            rows = torch.tensor([0, 127, 128, len(expected) - 1])
            tensors |= {"expected": expected[rows], "expected_rows": rows}
        metadata = {
            "library": f"{library} {importlib.metadata.version(library)}",
            "quantization_config": json.dumps(config),
        }
        path = Path(__file__).with_name(f"{variant}.safetensors")
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)


if __name__ == "__main__":
    main()
