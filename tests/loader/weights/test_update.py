"""`update_weights` against an engine that loaded the same weights from a checkpoint, bit for bit."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mpkc
from mpkc.frontend import lower_model
from runtime_loader import MpkcError, UsageError
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.cuda import packing, spills
from runtime_loader.functions.arrays import to_numpy
from tests.frontend.families import test_gemma3, test_glm4_moe_lite, test_qwen3_5
from tests.kernels.test_compression import CASES, SMALL, spread_exponents
from tests.speculation.test_drafters import USUAL
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, GPU, on, write_model_artifact
from tests.support.matching import assert_same_bits
from tests.support.quantized.toys import quantize_toy
from tests.support.rounds import build_with_drafter, run_rounds
from tests.support.toys import toy_tokens, write_toy

TOKENS = toy_tokens(3, 256)
EMBEDDINGS, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
KEYS, DOWN = "model.layers.0.self_attn.k_proj.weight", "model.layers.0.mlp.down_proj.weight"


class Foreign:
    """An array of an unknown library. To the host harness, whose GPUs have the host's memory, it can be on a GPU."""

    def __init__(self, tensor, place):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, lambda: place


def placed(device, tensors):
    """As a trainer on that device would have them."""
    if device.name == "gpu":
        return {name: tensor.cuda() for name, tensor in tensors.items()}
    return {name: Foreign(tensor, (2 if device.name == "host" else 1, 0)) for name, tensor in tensors.items()}


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def retrained(folder, tensors=None):
    """A copy of the checkpoint, in which each row has been turned by one place unless `tensors` are given."""
    copy = shutil.copytree(folder, folder.with_name("retrained"), dirs_exist_ok=True)
    tensors = tensors or {name: tensor.roll(1, -1) for name, tensor in tensors_of(folder).items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def in_every_layout(tensors):
    """The same numbers. Some are in FP32, some have their columns side by side, and some leave gaps."""
    layouts = [
        lambda x: x,
        lambda x: x.float(),
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: torch.stack([x * torch.nan, x], -1).float()[..., 1],
    ]
    return {name: layouts[number % len(layouts)](tensor) for number, (name, tensor) in enumerate(tensors.items())}


def logits_with(device, out, folder):
    with device.load(out, folder) as engine:
        return engine.logits(TOKENS)


def build_compressed(device, tmp_path, case):
    """The tests of compression compile the same source."""
    write, changes = CASES[case]
    spread_exponents(folder := write(tmp_path / "toy"))
    return folder, device.build_model(folder, **ALL_ENTRY_POINTS, **changes, compress=True)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = write_toy(tmp_path_factory.mktemp("update") / "toy", "qwen2", **SMALL)
    return folder, EMULATOR.build_model(folder, max_batch=2)


@on("host", "gpu")
@pytest.mark.parametrize("case", ["two ranks", "experts"])
def test_compressed_weights_are_replaced_in_place(device, tmp_path, case, monkeypatch):
    folder, out = build_compressed(device, tmp_path, case)
    monkeypatch.setattr(spills, "_FIRST_CAPACITY", 1)
    monkeypatch.setattr(packing, "STAGING_BYTES", 40_000)  # Pieces then end within tiles.
    expected = logits_with(device, out, new := retrained(folder))
    with device.load(out) as engine:
        before = engine.logits(TOKENS)
        assert np.abs(before - expected).max() > 0.5
        engine.update_weights(placed(device, in_every_layout(tensors_of(new))))
        assert_same_bits(engine.logits(TOKENS), expected)
        for part in (0, 1):  # The matrices of one matmul share tiles, and now come apart and from the host.
            engine.update_weights(list(tensors_of(folder).items())[part::2])
        assert_same_bits(engine.logits(TOKENS), before)


@on("host", "gpu")
def test_a_bad_update_leaves_a_gpu_as_it_was_and_good_ones_leak_no_spills(device, tmp_path, monkeypatch):
    folder, out = build_compressed(device, tmp_path, "two ranks")
    monkeypatch.setattr(spills, "_FIRST_CAPACITY", 1)
    old, new = tensors_of(folder), tensors_of(retrained(folder))
    with device.load(out) as engine:
        before, ranks = engine.logits(TOKENS), engine.backend.ranks
        for name, number in ((DOWN, torch.nan), (KEYS, -torch.inf), (DOWN, 3.4e38), (NORM, torch.nan)):
            spoilt = new[name].float()
            spoilt.view(-1)[-1] = number
            with pytest.raises(UsageError, match=f"'{name}' holds NaN.*No weight was changed"):
                engine.update_weights(placed(device, {x: new[x] for x in (KEYS, DOWN, NORM)} | {name: spoilt}))
        with pytest.raises(UsageError, match="ties its output head"):
            engine.update_weights(placed(device, {EMBEDDINGS: new[EMBEDDINGS], HEAD: old[EMBEDDINGS]}))

        def no_memory(more):
            raise MpkcError("CUDA failed: out of memory.")

        with monkeypatch.context() as patch, pytest.raises(MpkcError, match=r"out of memory\. No weight was changed"):
            patch.setattr(ranks[-1].spills, "reserve", no_memory)
            engine.update_weights(placed(device, {DOWN: new[DOWN]}))
        assert_same_bits(engine.logits(TOKENS), before)

        # Every strip spills, and then none does. The pool must not grow while weights are written.
        monkeypatch.setattr(spills.SpillPool, "_grow", None)
        wild, used = old[DOWN] * 2.0 ** -(torch.arange(old[DOWN].shape[1]) % 64), []
        for matrix in [wild, torch.ones_like(wild)] * 8 + [old[DOWN]]:
            engine.update_weights(placed(device, {DOWN: matrix, KEYS: old[KEYS]}))
            used.append(ranks[0].spills.used)
        assert min(np.diff(used)) < 0, "no spill was reclaimed"
        assert_same_bits(engine.logits(TOKENS), before)


@pytest.mark.gpu
def test_it_waits_for_the_producers_stream_and_takes_parameters(tmp_path):
    folder, out = build_compressed(GPU, tmp_path, "two ranks")
    expected, new = logits_with(GPU, out, retrained(folder)), placed(GPU, tensors_of(retrained(folder)))
    parameters = {name: torch.nn.Parameter(torch.full_like(tensor, torch.nan)) for name, tensor in new.items()}
    with GPU.load(out) as engine:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            torch.cuda._sleep(500_000_000)
            for name, parameter in parameters.items():
                parameter.copy_(new[name])
        engine.update_weights(parameters)
        assert_same_bits(engine.logits(TOKENS), expected)


@pytest.mark.gpu
def test_it_takes_cupy_arrays_beside_others(tmp_path):
    import cupy

    folder, out = build_compressed(GPU, tmp_path, "two ranks")
    expected, new = logits_with(GPU, out, retrained(folder)), tensors_of(retrained(folder))
    reversed_rows = {name: cupy.asarray(to_numpy(new[name].float().flip(0)))[::-1] for name in (KEYS, NORM)}
    with GPU.load(out) as engine:
        engine.update_weights(placed(GPU, new) | reversed_rows | {DOWN: new[DOWN].pin_memory()})
        assert_same_bits(engine.logits(TOKENS), expected)


def test_weights_that_a_build_quantizes_are_quantized_as_they_arrive(device, tmp_path):
    folder = write_toy(tmp_path / "toy", "llama", **SMALL)
    model = lower_model(open_checkpoint(folder).config(), quantize="int4")
    out = write_model_artifact(folder, model, device.compile(model.graph, device.target(sms=1)))
    new = tensors_of(retrained(folder))
    with device.load(out) as engine:
        engine.update_weights(placed(device, in_every_layout(new)))
        with pytest.raises(UsageError, match="a number beyond ±65536"):
            engine.update_weights(placed(device, {KEYS: -new[KEYS], DOWN: new[DOWN] * 1e9}))
        assert_same_bits(engine.logits(TOKENS), logits_with(device, out, retrained(folder)))


@on("emulator", "gpu")
def test_an_artifact_of_format_1_takes_updates(device, tmp_path, quick_builds):
    out = Path(__file__).parents[2] / "artifacts/v1/artifact"
    new = retrained(shutil.copytree(out / "weights", tmp_path / "toy"))
    with device.load(out) as engine:
        engine.update_weights(placed(device, in_every_layout(tensors_of(new))))
        assert_same_bits(engine.logits(TOKENS), logits_with(device, out, new))


def test_experts_come_fused_or_apart_and_computed_matrices_follow_their_sources(tmp_path):
    import transformers

    folder = test_glm4_moe_lite.TestGlm4MoeLite.toy.write(tmp_path / "toy")
    out, new = EMULATOR.build_model(folder, sms=2), retrained(folder)
    fused = transformers.AutoModelForCausalLM.from_pretrained(new).state_dict()
    assert fused.keys() - tensors_of(new).keys()
    with EMULATOR.load(out) as engine:
        before = engine.logits(TOKENS)
        engine.update_weights(fused)
        assert_same_bits(engine.logits(TOKENS), logits_with(EMULATOR, out, new))
        with pytest.raises(UsageError, match="also gives under another name"):
            engine.update_weights(fused | tensors_of(new))
        engine.update_weights(tensors_of(folder))
        assert_same_bits(engine.logits(TOKENS), before)


@pytest.mark.parametrize("family", [test_gemma3.TestGemma3, test_qwen3_5.TestQwen35])
def test_a_multimodal_model_as_transformers_has_it_in_memory(tmp_path, family):
    """It renames the first one's vision tower, and loads only the language model of the second."""
    import transformers

    folder = family.toy.write(tmp_path / "toy")
    out, new = EMULATOR.build_model(folder, sms=1), retrained(folder)
    in_memory = transformers.AutoModelForCausalLM.from_pretrained(new).state_dict()
    with EMULATOR.load(out) as engine:
        engine.update_weights(in_memory)
        assert_same_bits(engine.logits(TOKENS), logits_with(EMULATOR, out, new))
        with pytest.raises(UsageError, match="also gives under another name"):
            engine.update_weights(in_memory | tensors_of(new))
        for name in ("model.audio_tower.weight", "model.layers.9.mlp.up_proj.weight"):
            with pytest.raises(UsageError, match=f"no weight '{name}'"):
                engine.update_weights({name: torch.ones(1)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "another model"])
def test_it_reaches_a_drafter_only_if_that_is_in_the_models_checkpoint(tmp_path, kind):
    if kind == "mtp":
        folder, draft, _ = USUAL["mtp"](tmp_path)
    else:
        folder, draft = (write_toy(tmp_path / name, "llama", **SMALL) for name in ("toy", "drafter"))
    out, new = build_with_drafter(EMULATOR, folder, draft, 2, sms=2), retrained(folder)
    with EMULATOR.load(out, speculate="always") as engine, EMULATOR.load(out, new, speculate="always") as fresh:
        run_rounds(engine, [TOKENS], 2, 1, 3)
        engine.update_weights(tensors_of(new))
        ours, theirs = (run_rounds(each, [TOKENS], 2, 1, 3)[0][0][1] for each in (engine, fresh))
    assert_same_bits(ours.logits, theirs.logits)
    assert_same_bits(ours.draft_logits, theirs.draft_logits)


def test_either_name_sets_a_tied_weight(tmp_path):
    folder = write_toy(tmp_path / "toy", "llama", tie_word_embeddings=True, **SMALL)
    out, old = EMULATOR.build_model(folder, sms=2, gpus=2), tensors_of(folder)
    table = old[EMBEDDINGS].flip(0)
    expected = logits_with(EMULATOR, out, retrained(folder, old | {EMBEDDINGS: table}))
    for update in ({HEAD: table}, {EMBEDDINGS: table, HEAD: table}, {EMBEDDINGS: table, HEAD: table.float()}):
        with EMULATOR.load(out) as engine:
            engine.update_weights(iter(update.items()))
            assert_same_bits(engine.logits(TOKENS), expected)


@pytest.mark.parametrize(
    "convert",
    [
        torch.nn.Parameter,
        torch.Tensor.half,
        to_numpy,
        lambda x: to_numpy(x.float().flip(0))[::-1],
        lambda x: Foreign(x, (3, 0)),
    ],
)
def test_some_weights_in_any_kind_of_array(toy, convert):
    (folder, out), old = toy, tensors_of(toy[0])
    some = {name: (old[name].flip(0) * 64).round() / 64 for name in (KEYS, KEYS.replace("weight", "bias"), NORM)}
    with EMULATOR.load(out) as engine:
        engine.update_weights((name, convert(tensor)) for name, tensor in some.items())
        assert_same_bits(engine.logits(TOKENS), logits_with(EMULATOR, out, retrained(folder, old | some)))


def test_cached_prefixes_are_dropped_and_a_running_request_goes_on(toy):
    (folder, out), prompt = toy, toy_tokens(70, 256)
    with EMULATOR.load(out, new := retrained(folder)) as engine:
        expected = list(engine.generate(prompt, 4, ignore_eos=True))
    with EMULATOR.load(out) as engine:
        assert list(engine.generate(prompt, 4, ignore_eos=True)) != expected
        running = engine.generate(TOKENS, 40, ignore_eos=True)
        next(running)
        engine.update_weights(tensors_of(new))
        assert list(engine.generate(prompt, 4, ignore_eos=True)) == expected
        assert len(list(running)) == 39
    with pytest.raises(UsageError, match="closed"):
        engine.update_weights({})


def test_a_bad_update_changes_nothing(toy):
    old = tensors_of(toy[0])
    good, norm = (KEYS, -old[KEYS]), old[NORM]

    def failing():
        yield good
        raise OSError("the trainer has gone")

    def refilling():
        for name in (NORM, "model.layers.0.input_layernorm.weight"):
            yield name, norm.normal_()

    refused = [
        ([good, ("module." + NORM, norm)], "no weight 'module.model.norm.weight'"),
        ([good, (NORM, norm[1:])], r"shape \[95\], and must have \[96\]"),
        ([good, (DOWN, old[DOWN].T)], "shape"),
        ([good, (NORM, norm.int())], "type I32"),
        ([good, (NORM, norm.double())], "not bfloat16, float16 or float32"),
        ([good, (NORM, np.ones(96))], "type float64"),
        ([good, (NORM, np.ones(96, ">f4"))], "order"),
        ([good, (NORM, norm.tolist())], "is a list"),
        ([good, (NORM, norm.to("meta"))], "cannot be read"),
        ([good, (NORM, norm.to_sparse())], "cannot be read"),
        ([good, (NORM, Foreign(norm, (10, 0)))], "neither in the host's memory"),
        ([good, (DOWN, Foreign(old[DOWN], (2, 0)))], "runs on the CPU"),
        ([good, (NORM, norm / 0)], "holds NaN"),
        ([good, (HEAD, (old[HEAD] * 1e9).half())], "holds NaN"),
        ([good, good], "twice"),
        ([good, norm], "Item 1"),
        (torch.nn.Linear(1, 1), "not a Linear"),
        (refilling(), "same memory"),
    ]
    with EMULATOR.load(toy[1]) as engine:
        before = engine.logits(TOKENS)
        for update, message in refused:
            with pytest.raises(mpkc.UsageError, match=f"(?s){message}.*No weight was changed"):
                engine.update_weights(update)
        with pytest.raises(OSError, match="the trainer has gone"):
            engine.update_weights(failing())
        engine.update_weights({})
        assert_same_bits(engine.logits(TOKENS), before)


def test_a_quantized_checkpoint_takes_only_its_floats(tmp_path):
    twin, folder = write_toy(tmp_path / "twin", "llama", hidden_size=128, intermediate_size=128), tmp_path / "toy"
    quantize_toy(twin, folder, "ct-fp8-channel")
    stored = tensors_of(folder)
    with EMULATOR.load(EMULATOR.build_model(folder)) as engine:
        before = engine.logits(TOKENS)
        for update in ({DOWN: tensors_of(twin)[DOWN]}, {f"{DOWN}_scale": stored[f"{DOWN}_scale"]}):
            with pytest.raises(UsageError, match="stores quantized"):
                engine.update_weights(update)
        engine.update_weights({HEAD: -stored[HEAD]})
        assert_same_bits(engine.logits(TOKENS), -before)
