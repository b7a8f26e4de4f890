"""Quantized checkpoints and `--quantize`: against each format's own library, and against transformers."""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkc
from mpkc.codegen import nvrtc
from mpkc.frontend import lower_model
from mpkc.ir import builder, ops
from mpkc.oracle import run_reference
from mpkc.passes.sharding import shard
from mpkc.targets.plan import Plan, StagePlan
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.weights import formats
from runtime_loader.weights.codes import quantize
from runtime_loader.weights.containers import Scheme
from runtime_loader.weights.formats import quantized_formats
from runtime_loader.weights.origins import Origin, View
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, on, write_graph_artifact, write_model_artifact
from tests.support.matching import Text, assert_batch_matches, assert_matches, assert_prefill_matches
from tests.support.other_toys import write_other_toy
from tests.support.quantized.toys import SAMPLES, VARIANTS, config_of, pack_int4, quantize_toy, random_mxfp4
from tests.support.toys import toy_config, toy_tokens, write_toy
from tests.support.user import SMALL, assert_refused, cli, edit_json, succeeds

SIZES = {"hidden_size": 160, "intermediate_size": 352, "head_dim": 32, "num_attention_heads": 6}
ONE_GROUP = next(iter(config_of("ct-int4")["config_groups"].values()))


def schemes_of(config, family="llama", **changes):
    graph = lower_model(toy_config(family, quantization_config=config, **changes)).graph
    return {origin.views[0].module: origin.scheme for origin in graph.origins if len(origin.shape) == 2}


def scheme_of(variant):
    return schemes_of(config_of(variant))["model.layers.0.mlp.up_proj"]


def open_sample(folder, variant):
    shutil.copy(SAMPLES / f"{variant}.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    sample = open_checkpoint(folder)
    infos = sample.tensor_infos()
    return sample, infos["layer.weight" if "expected_rows" in infos else "expected"].shape


def with_weights(variant="ct-int4", **changes):
    (group,) = config_of(variant)["config_groups"].values()
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_sample_unpacks_to_the_values_of_its_own_library(tmp_path, variant):
    (sample, shape), scheme = open_sample(tmp_path, variant), scheme_of(variant)
    infos, origin = sample.tensor_infos(), Origin("layer", shape, (View("layer.weight", shape),), 0, scheme)
    for name, each in origin.tensors(infos).items():
        assert (infos[name].shape, infos[name].dtype in each.types) == (each.shape, True)
    expected, rows = sample.tensor("expected"), [0, 127, 128, shape[0] - 1] if "expected_rows" in infos else slice(None)
    codes, _ = origin.read_codes(sample)
    # Each library rounds the product to the type of its scales.
    rounded = codes.values(range(shape[0]))[rows].astype(
        ml_dtypes.bfloat16 if variant.startswith("ct-") else expected.dtype
    )
    np.testing.assert_array_equal(rounded.astype(np.float32), expected.astype(np.float32))
    np.testing.assert_allclose(origin.values(sample)[rows].astype(np.float32), expected, rtol=2**-7)

    if scheme.code == "int4":
        unpacked = codes.packing.unpack(codes.tensor, range(shape[0]), range(shape[1]))
        for name, tensor in pack_int4(config_of(variant), unpacked, codes.zeros, codes.scales, codes.groups).items():
            if name != "weight_shape":
                np.testing.assert_array_equal(tensor, sample.tensor(f"layer.{name}").astype(tensor.dtype))


def test_the_device_decodes_every_weight_to_the_bit(tmp_path, device):
    """All samples, MXFP4 and every kind of `--quantize`, in one kernel. A one-hot input reads a column out."""
    tensors, weights = {}, []
    for variant in VARIANTS:
        (folder := tmp_path / variant).mkdir()
        sample, shape = open_sample(folder, variant)
        needed = Origin("layer", shape, (View("layer.weight", shape),), 0, scheme_of(variant)).tensors(
            sample.tensor_infos()
        )
        on_host = ("awq-32", "gptq-act-order", "gptq-zero-wrap", "ct-int4-asymmetric", "ct-fp8-block", "modelopt-nvfp4")
        if variant in on_host or device.name != "host":
            tensors |= {name.replace("layer", variant): sample.tensor(name) for name in needed}
            weights.append(ops.Weight(f"{variant}.weight", shape, scheme=scheme_of(variant)))
    floats = np.random.default_rng(0).standard_t(2, (21, 200)).astype(np.float32)
    floats[0], floats[1], floats[2, :128] = 0, abs(floats[1]), floats[2, :128] * np.logspace(-8, 0, 128)
    for code, dtype in (("fp8", np.float32), ("int4", np.float16), ("mxfp4", np.float32), ("nvfp4", np.float32)):
        tensors[f"{code}.weight"] = floats.astype(dtype)
        scheme = Scheme(code, "floats", quantized_formats()[code].default_group)
        weights.append(ops.Weight(f"{code}.weight", floats.shape, scheme=scheme))
    tensors["fused_blocks"], tensors["fused_scales"], fused = random_mxfp4((2, 48, 320), 1, np.random.default_rng(0))
    odd_rows = View("fused", (48, 320), first_row=1, transposed=True, experts=2, row_step=2)
    weights.append(ops.Weight("up", (24, 320), views=(odd_rows,), scheme=Scheme("mxfp4", "mxfp4", 32)))
    (folder := tmp_path / "all").mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")

    x = builder.array_input("x", 320)
    graph = builder.function(**{w.name: builder.matmul(builder.slice_last(x, 0, w.shape[1]), w) for w in weights})
    with device.load(write_graph_artifact(folder, device.compile(graph, device.target(sms=1)))) as engine:
        columns = [*range(0, 320, 7), 127, 128, 199, 255, 319]
        outputs = [engine(np.arange(320) == column) for column in columns]
    for weight in weights:
        expected = np.pad(
            weight.origin.values(open_checkpoint(folder)).astype(np.float32), ((0, 0), (0, 320 - weight.shape[1]))
        )
        np.testing.assert_array_equal(
            np.stack([each[weight.name] for each in outputs], 1), expected[:, columns], weight.name
        )
    np.testing.assert_array_equal([each["up"] for each in outputs], fused[0, columns, 1::2].astype(np.float32))


@on("host", "gpu")
def test_a_round_of_strips_may_lie_in_one_tile_or_span_several(tmp_path, device):
    """Real widths are multiples of 1,024, where the strips of a round share their addresses as far as they can."""
    shapes = [("int4", 1, 4), ("int4", 4, 4), ("int4", 6, 4), ("int4", 4, 12), ("fp8", 3, 4), ("fp8", 4, 8)]
    shapes += [("bf16", 4, 6), ("bf16", 6, 2)]
    rng, weights, stages = np.random.default_rng(0), [], {}
    for n, (code, thousands, tiles) in enumerate(shapes):
        scheme = None if code == "bf16" else Scheme(code, "floats")
        weights.append(ops.Weight(f"w{n}.weight", (40, 1024 * thousands), scheme=scheme))
        stages[f"w{n}"] = StagePlan(tiles=tiles, tasks=1)
    (folder := tmp_path / "weights").mkdir()
    tensors = {weight.name: rng.normal(size=weight.shape).astype(ml_dtypes.bfloat16) for weight in weights}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")

    graph = builder.function(
        **{w.name: builder.matmul(builder.array_input(f"x{w.name}", w.shape[1]), w) for w in weights}
    )
    inputs = {f"x{weight.name}": rng.integers(-9, 10, weight.shape[1]) for weight in weights}
    compiled = device.compile(graph, device.target(sms=1, plan=Plan(stages=stages)))
    with device.load(write_graph_artifact(folder, compiled)) as function:
        outputs = function(**inputs)
    for weight in weights:
        expected = weight.origin.values(open_checkpoint(folder)).astype(np.float64) @ inputs[f"x{weight.name}"]
        assert np.linalg.norm(outputs[weight.name] - expected) < 1e-5 * np.linalg.norm(expected), weight.name


@pytest.fixture
def toy_format(monkeypatch):
    """Acts as if the toy's two files lay beside those of the other formats."""
    folder = SAMPLES / "toy_format"
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(folder)])
    monkeypatch.setattr(nvrtc, "HEADER_FOLDERS", [*nvrtc.HEADER_FOLDERS, folder])
    formats.formats.cache_clear()
    yield "toy"
    formats.formats.cache_clear()


def test_a_new_format_is_one_module_and_one_header(tmp_path, device, toy_format):
    twin = write_toy(tmp_path / "twin", "qwen3", **SIZES)
    model = lower_model(open_checkpoint(twin).config(), toy_format)
    out = write_model_artifact(twin, model, device.compile(model.graph, device.target(sms=2)))
    assert re.findall(r"formats/(\w+)", open_artifact(out).read("ir/kernel.cu").decode()) == ["bf16", "toy"]
    tokens = toy_tokens(8, 301)
    with device.load(out) as engine:
        logits = engine.logits(tokens)
    assert run_reference(twin, tokens, origins=model.graph.origins).compare(logits).matches
    assert not run_reference(twin, tokens).compare(logits).matches, "the weights were not quantized"


@pytest.mark.parametrize(("code", "error"), [("fp8", 2**-4), ("int4", 1 / 15)])
def test_quantizing_takes_the_nearest_code(code, error):
    matrix = np.random.default_rng(0).normal(0, 1, (16, 300)).astype(np.float32)
    codes = quantize(matrix, quantized_formats()[code], 128)
    largest = np.maximum.reduceat(abs(matrix), [0, 128, 256], axis=1)[:, codes.groups]
    bound = 1.01 * error * (abs(matrix) + largest / 2**14 if code == "fp8" else largest * 1.1)
    assert (abs(codes.values(range(16)) - matrix) <= bound).all()


def assert_all_entry_points_match(engine, twin):
    text = Text(twin, toy_tokens(12, 301))
    assert_matches(engine, twin, text.tokens[:4])
    assert_prefill_matches(engine, text, [9])
    assert_batch_matches(engine, [(text, 0), (text, 7)])


@on("emulator", "gpu")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_toy_of_every_format_matches(tmp_path, device, variant):
    twin, gpus = write_toy(tmp_path / "twin", "qwen2", **SIZES), 1 + VARIANTS.index(variant) % 3
    with device.load(
        device.build_model(quantize_toy(twin, tmp_path / "toy", variant), gpus=gpus, **ALL_ENTRY_POINTS)
    ) as engine:
        assert_all_entry_points_match(engine, twin)


@on("host", "gpu")
@pytest.mark.parametrize(
    ("variant", "target"),
    [("gptq-act-order", {}), ("fp8-block", {"gpus": 2, "bulk_copies": False, "wgmma": False})],
    ids=["int4 out of order", "fp8 on two ranks without wgmma"],
)
def test_the_device_code_matches_in_every_entry_point(tmp_path, device, variant, target):
    twin = write_toy(tmp_path / "twin", "qwen3", **SIZES | {"intermediate_size": 1120})
    out = device.build_model(quantize_toy(twin, tmp_path / "toy", variant), sms=2, **ALL_ENTRY_POINTS, **target)
    with device.load(out) as engine:
        assert_all_entry_points_match(engine, twin)
    with device.load(out, "random") as engine, EMULATOR.load(out, "random") as emulator:
        expected = emulator.logits([5, 6])
        assert np.linalg.norm(engine.logits([5, 6]) - expected) < 0.005 * np.linalg.norm(expected)


@on("emulator", "gpu")
def test_fused_tensors_and_a_quantized_head_match(tmp_path, device):
    twin = write_other_toy(tmp_path / "twin", "phi3")
    quantized = quantize_toy(twin, tmp_path / "toy", "gptq-v2", lambda name: "embed" not in name, lm_head=True)
    with device.load(device.build_model(quantized, gpus=2)) as engine:
        assert_matches(engine, twin, toy_tokens(64, 301))


@pytest.mark.parametrize(("variant", "exchanges"), [("awq", 3), ("fp8-block", 3), ("gptq-act-order", 8)])
def test_quantized_layers_are_divided_as_plain_ones_unless_reordered(variant, exchanges):
    config = toy_config("qwen3", quantization_config=config_of(variant), **SIZES | {"intermediate_size": 768})
    graph = shard(lower_model(config).graph, EMULATOR.target(gpus=4))
    assert sum(isinstance(value.op, ops.Exchange) for value in graph.values) == exchanges


@pytest.mark.parametrize(("code", "family"), [("fp8", "gpt2"), ("int4", "gemma3_text")])
def test_quantize_builds_verifies_and_lowers_the_floor(tmp_path, quick_builds, code, family):
    model, tokens = write_other_toy(tmp_path / "model", family), toy_tokens(8, 301)
    succeeds("build", model, "-o", tmp_path / "out", "--quantize", code, "--gpus", 2, *SMALL)
    assert "emulator, matches" in succeeds("verify", tmp_path / "out", "--device", "cpu", "--tokens", 8).out
    assert f"Weights     {code}, from" in succeeds("inspect", tmp_path / "out").out
    with mpkc.load(tmp_path / "out", "cpu") as engine:
        error = run_reference(model, tokens).compare(engine.logits(tokens)).mean_error
    assert 0.01 < error < (0.1 if code == "fp8" else 0.4)
    plain = mpkc.build(model, tmp_path / "plain", target="h100", sms=3, max_batch=1)
    floors = [open_artifact(out).manifest.kernel.weight_bytes_per_step for out in (tmp_path / "out", plain)]
    assert floors[0] < 0.65 * floors[1]


def test_verify_dequantizes_a_checkpoint_for_transformers(tmp_path, quick_builds):
    model = quantize_toy(write_toy(tmp_path / "twin", "qwen3", **SIZES), tmp_path / "model", "awq")
    said = succeeds("build", model, "-o", tmp_path / "out", *SMALL).err
    assert "rounded" not in said and "ignores" not in said
    assert "emulator, matches" in succeeds("verify", tmp_path / "out", "--device", "cpu", "--tokens", 8).out
    assert_refused(
        cli("build", model, "-o", tmp_path / "new", "--quantize", "int4"), 2, "--quantize", "quantization_config"
    )
    assert_refused(
        cli("bench", tmp_path / "out", "--device", "cpu", "--weights", tmp_path / "twin"), 1, "quant_method", '"awq"'
    )


def test_a_nan_among_the_codes_is_an_error(tmp_path, device):
    (folder := tmp_path / "nan").mkdir()
    weight = ops.Weight("layer.weight", (8, 128), scheme=Scheme("fp8", "fp8"))
    codes = np.ones(weight.shape, ml_dtypes.float8_e4m3fn)
    codes[3, 77] = np.nan
    save_file({"layer.weight": codes, "layer.weight_scale": np.array(2, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    graph = builder.function(y=builder.matmul(builder.array_input("x", 128), weight))
    with device.load(write_graph_artifact(folder, device.compile(graph, device.target(sms=1)))) as engine:
        np.testing.assert_array_equal(engine(np.ones(128)), [256, 256, 256, np.nan, 256, 256, 256, 256])


def test_a_config_that_misdescribes_its_tensors_is_refused(tmp_path, quick_builds):
    model = quantize_toy(write_toy(tmp_path / "twin", "llama", **SIZES), tmp_path / "model", "gptq-act-order")
    build = ["build", model, "-o", tmp_path / "out", *SMALL, "--max-batch", 1]
    edit_json(model / "config.json", quantization_config=config_of("gptq-act-order") | {"group_size": 32})
    assert_refused(cli(*build), 1, "qzeros", "shape")
    edit_json(model / "config.json", quantization_config=None)
    assert_refused(cli(*build), 1, "no tensor", "proj.weight")
    edit_json(model / "config.json", quantization_config=config_of("gptq-act-order") | {"desc_act": False})
    succeeds(*build)
    assert_refused(cli("bench", tmp_path / "out", "--device", "cpu"), 1, "g_idx", "desc_act")


@pytest.mark.parametrize(
    ("variant", "changes", "kept"),
    [
        ("awq", {"modules_to_not_convert": ["down_proj"], "version": "GEMM"}, {"down_proj", "lm_head"}),
        (
            "gptq",
            {
                "modules_in_block_to_quantize": [
                    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                    ["self_attn.o_proj"],
                    ["mlp.down_proj"],
                ]
            },
            {"gate_proj", "up_proj", "lm_head"},
        ),
        ("fp8-block", {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}, {"lm_head"}),
        ("fp8-block", {"modules_to_not_convert": None, "ignored_layers": ["o_proj"]}, {"o_proj"}),
        ("ct-int4", {"ignore": ["re:.*self_attn.[qk]_proj$"]}, {"q_proj", "k_proj"}),
        (
            "modelopt-fp8",
            {"ignore": ["model.layers.*.mlp.gate", "*.[qk]_proj", "lm_head"]},
            {"q_proj", "k_proj", "lm_head"},
        ),
        (
            "modelopt-nvfp4",
            {"exclude_modules": ["model.layers.?.mlp"]},
            {"gate_proj", "up_proj", "down_proj", "lm_head"},
        ),
    ],
)
def test_the_config_says_which_matrices_stay_as_they_are(variant, changes, kept):
    schemes = schemes_of(config_of(variant) | changes)
    assert {module.rpartition(".")[2] for module, scheme in schemes.items() if scheme is None} == {
        *kept,
        "embed_tokens",
    }


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("awq", {"version": "gemv"}, 'version is "gemv"'),
        ("awq", {"bits": 8}, "bits is 8"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"group_size": 48}, "group_size is 48.*multiple of 32"),
        ("awq", {"modules_to_not_convert": "lm_head"}, "list of module names"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"dynamic": {"-:.*down": {}}}, "dynamic"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8-block", {"scale_fmt": "ue8m0"}, "ue8m0"),
        ("fp8-block", {"weight_block_size": [1, 16]}, "weight_block_size.1 is 16"),
        ("fp8-block", {"modules_to_not_convert": ["("]}, "no pattern"),
        *(
            (variant, with_weights(variant, actorder=order), "actorder is")
            for variant in ("ct-fp8-block", "ct-fp8-channel", "ct-int4")
            for order in ("group", "dynamic", True)
        ),
        ("ct-fp8-block", with_weights("ct-fp8-block", sub_block_structure=[1, 32]), "sub_block_structure"),
        ("ct-fp8-block", with_weights("ct-fp8-block", scale_dtype="torch.uint8"), "scale_dtype"),
        ("ct-int4", {"config_groups": {"a": ONE_GROUP | {"format": "marlin-24"}}}, "marlin-24"),
        ("ct-int4", {"config_groups": {"a": None}}, "one group or more"),
        ("ct-int4", {"moe_sparsity_config": {"format": "any"}}, "moe_sparsity_config"),
        ("fp8-block", {"expert_dtype": "fp4"}, "expert_dtype"),
        ("awq", {"desc_act": True}, "desc_act"),
        ("ct-int4", with_weights(num_bits=8), "num_bits is 8"),
        ("ct-int4", with_weights(type="float"), 'type is "float"'),
        ("ct-int4", with_weights(strategy="tensor_group"), "tensor_group"),
        ("ct-int4", {"format": "int-quantized"}, "int-quantized"),
        ("ct-nvfp4", with_weights("ct-nvfp4", group_size=32), "group_size is 32"),
        ("ct-nvfp4", {"format": "mxfp4-pack-quantized"}, "mxfp4-pack-quantized"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size is 32"),
        ("modelopt-nvfp4", {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is null"),
        (
            "modelopt-fp8",
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}},
            "W8A16",
        ),
        ("ct-int4", {"config_groups": {"W4A16": ["Linear"]}}, "config_groups.W4A16"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_variant_that_is_not_built_is_refused_by_name(variant, changes, message):
    with pytest.raises(MpkcError, match=message):
        schemes_of(config_of(variant) | changes)
