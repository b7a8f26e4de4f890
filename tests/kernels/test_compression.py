"""`--compress` against the same build without it, bit for bit."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mpkc
from mpkc.ir import builder, ops
from mpkc.pipeline.job import BuildJob, Options
from runtime_loader.cuda import spills
from runtime_loader.weights.origins import random_tensor
from tests.frontend.families import test_glm4_moe_lite
from tests.support.devices import ALL_ENTRY_POINTS, on, write_graph_artifact
from tests.support.launches import logits_of
from tests.support.matching import Text, assert_same_bits, prefilled
from tests.support.other_toys import write_other_toy
from tests.support.toys import COMMON_CONFIG, toy_tokens, write_toy

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 20}
CASES = {
    "tied": (lambda to: write_toy(to, "qwen3", tie_word_embeddings=True, **SMALL), {"sms": 4}),
    "experts": (lambda to: write_other_toy(to, "mixtral", **SMALL), {"sms": 2}),
    "latent": (test_glm4_moe_lite.TestGlm4MoeLite.toy.write, {"sms": 2}),
    "two ranks": (
        lambda to: write_toy(to, "llama", tie_word_embeddings=True, **SMALL),
        {"gpus": 2, "sms": 2, "wgmma": False},
    ),
}


def spread_exponents(folder):
    """Gives each matrix a few tiny weights, and some of its rows zeros, subnormals and exponents of every size."""
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for matrix in (tensor.view(-1, tensor.shape[-1]) for tensor in tensors.values() if tensor.ndim > 1):
        share = np.where(rng.random((len(matrix), 1)) < 0.05, 0.5, 0.002)
        factors = np.where(rng.random(matrix.shape) < share, 2.0 ** -rng.integers(140, size=matrix.shape), 1)
        matrix *= torch.from_numpy(factors).to(matrix.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@on("host", "gpu")
@pytest.mark.parametrize("case", CASES)
def test_every_entry_point_gives_the_bits_of_uncompressed_weights(device, tmp_path, case, monkeypatch, caplog):
    write, changes = CASES[case]
    spread_exponents(folder := write(tmp_path / "toy"))
    monkeypatch.setattr(spills, "_FIRST_CAPACITY", 1)
    text, results = Text(folder, toy_tokens(40, COMMON_CONFIG["vocab_size"])), []
    for compress in (False, True):
        with device.load(device.build_model(folder, **ALL_ENTRY_POINTS, **changes, compress=compress)) as engine:
            assert ("--no-compress" in caplog.text) == compress
            with prefilled(engine, [(text, 24), (text, 0), (text, 1)], steps=1) as rows:
                results.append([logits_of(engine, rows[:1], 1), logits_of(engine, rows, 1)])
    for plain, compressed in zip(*results, strict=True):
        assert plain.std() > 0.1
        assert_same_bits(compressed, plain)


def build_matmuls(device, folder, matrices):
    """A function that multiplies one input by each matrix, all of 256 columns."""
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    tensors = {name: torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16) for name, bits in matrices.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    x = builder.array_input("x", 256)
    graph = builder.function(**{name: builder.matmul(x, ops.Weight(name, m.shape)) for name, m in matrices.items()})
    return write_graph_artifact(folder, device.compile(graph, device.target(sms=1, compress=True)))


def unpack(device, address, rows):
    """The bits of a matrix of 256 columns, as the format's module describes it. `address` is a buffer and an offset."""
    device.download(pool := np.empty(2, np.uint64), address[0])
    distance, spills = int(pool.view(np.int64)[0]), int(pool[1]) >> 32
    device.download(spilled := np.empty((spills or 1, 128), np.uint32), address[0] + distance)
    device.download(strips := np.empty((rows // 4, 388), np.uint32), sum(address))
    bits = np.empty((len(strips), 32, 32), np.uint16)
    for own, strip in zip(bits, strips, strict=True):
        nibbles, (bases, *patches) = strip[256:384], strip[384:].tolist()
        high = (np.stack([nibbles, nibbles >> 4 | nibbles << 28], axis=1) & 0x87878787) + np.uint32(bases)
        if patches[0] == 0xFFFFFFFF:
            high |= np.stack([spilled[patches[1]] << 3, spilled[patches[1]] >> 1], axis=1) & 0x78787878
        high = high.view(np.uint8).ravel()
        for patch in patches if patches[0] != 0xFFFFFFFF else ():
            high[patch >> 8] ^= patch >> 1 & 127
        low = strip[:256].view(np.uint8).reshape(2, 32, 16).transpose(1, 0, 2)
        own[:] = low.reshape(32, 32) | high.reshape(32, 32).astype(np.uint16) << 8
    # From [tile, strip, row, lane of the row, block, column of the lane].
    return bits.reshape(-1, 2, 8, 4, 16, 2).transpose(0, 2, 1, 4, 3, 5).reshape(rows, 256)


@on("host", "gpu")
def test_every_bit_pattern_survives(device, tmp_path):
    rng, patterns = np.random.default_rng(0), np.arange(1 << 16, dtype=np.uint16)
    usual = random_tensor("usual", (128, 256), 0).view(np.uint16)
    matrices = {
        "in_order": patterns.reshape(256, 256),
        "shuffled": rng.permutation(patterns).reshape(256, 256),
        "outliers": np.where(rng.random(usual.shape) < 0.002, rng.choice(patterns, usual.shape), usual),
        "tiny": np.where(rng.random(usual.shape) < 0.002, rng.choice(patterns[:9000], usual.shape), usual),
    }
    matrices["outliers"][:4, 3] = 0x7F80, 0xFF80, 0x7F7F, 0x8000
    with device.load(build_matmuls(device, tmp_path / "weights", matrices)) as function:
        rank = function.launcher._rank
        for step in function.launcher._kernel.pack_steps:
            bits = matrices[step.origin.name]
            assert np.array_equal(unpack(rank.device, (rank.bound["weights"], step.offset), len(bits)), bits)
        for column in (3, *rng.integers(256, size=5)):
            for name, output in function(x := (np.arange(256) == column).astype(np.float32)).items():
                with np.errstate(invalid="ignore"):
                    expected = (matrices[name].view(ml_dtypes.bfloat16).astype(np.float32) * x).sum(axis=1)
                np.testing.assert_array_equal(output, expected, err_msg=name)


@on("host")
def test_usual_weights_neither_spill_nor_warn(device, tmp_path, caplog):
    matrices = {name: random_tensor(name, (512, 256), 0).view(np.uint16) for name in "ab"}
    with device.load(build_matmuls(device, tmp_path / "weights", matrices)) as function:
        rank = function.launcher._rank
        rank.device.download(pool := np.empty(4, np.uint32), rank.bound["weights"])
    assert pool[3] == 0 and "--no-compress" not in caplog.text


def test_the_flag_shrinks_the_weights_and_the_floor_and_keeps_a_tuning(tmp_path, quick_builds):
    def kernel(compress):
        options = {"config_only": True, "target": "h100", "max_batch": 1, "tuning": "smollm2-135m-h100"}
        out = mpkc.build("smollm2-135m", tmp_path / str(compress), compress=compress, **options)
        return json.loads((out / "manifest.json").read_bytes())["kernel"]

    plain, compressed = kernel(False), kernel(True)
    assert compressed["weight_bytes_per_step"] / plain["weight_bytes_per_step"] == pytest.approx(12.125 / 16)
    assert compressed["buffers"]["weights"] / plain["buffers"]["weights"] == pytest.approx(12.125 / 16, rel=1e-3)
    assert [x["stages"] for x in compressed["entry_points"]] == [x["stages"] for x in plain["entry_points"]]


@pytest.mark.parametrize(
    ("preset", "options", "compresses"),
    [
        ("qwen3-8b", {}, True),
        ("qwen3-30b-a3b", {}, True),
        ("llama-3.2-1b", {"max_batch": 16}, True),
        ("qwen3-8b", {"compress": False}, False),
        ("qwen3-8b", {"max_batch": 128}, False),
        ("qwen3-8b", {"quantize": "int4"}, False),
        ("qwen3-8b", {"target": "a100"}, False),
        ("qwen3-8b", {"gpus": 8}, False),
        ("llama-3.2-1b", {}, False),
        ("qwen3-0.6b", {"compress": True}, True),
    ],
)
def test_it_is_the_default_where_it_is_faster_for_every_batch(preset, options, compresses):
    (target,) = BuildJob(preset, Options(**{"config_only": True, "target": "h100"} | options))._targets
    assert target.compress == compresses
