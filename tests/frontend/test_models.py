"""Toy checkpoints against transformers, on every device."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkc
from mpkc.oracle import position_errors
from runtime_loader import engine as engine_module
from tests.support.devices import EARLY_SPLIT, EMULATOR, first_split_position, on
from tests.support.graph_interpreter import read_tensors
from tests.support.matching import PROMPT_LENGTHS, assert_matches, assert_same_bits
from tests.support.toys import FAMILIES, toy_tokens, write_toy

TOKENS = toy_tokens(20, 301)
ORIGINAL = {"original_max_position_embeddings": 16}
ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_through_the_whole_path(tmp_path, device, family, monkeypatch):
    toy = write_toy(tmp_path / "toy", family)
    monkeypatch.setattr("mpkc.pipeline.job.choose_targets", lambda *_: [device.target()])
    out = mpkc.build(toy, tmp_path / "out", max_batch=1)
    with device.load(out) as engine:
        assert_matches(engine, toy, TOKENS)


@on("emulator", "gpu")
@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_so_small_that_epsilon_matters(tmp_path, device, family):
    toy = write_toy(tmp_path / "toy", family, embedding_std=0.003)
    with device.load(device.build_model(toy)) as engine:
        assert_matches(engine, toy, TOKENS)


@on("emulator", "gpu")
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_past_the_original_length(tmp_path, device, rope):
    toy = write_toy(tmp_path / "toy", "llama", rope_parameters=rope, max_position_embeddings=96)
    with device.load(device.build_model(toy)) as engine:
        assert_matches(engine, toy, toy_tokens(96, 301))


@pytest.mark.parametrize("storage", [{"shards": 3}, {"dtype": "float16"}, {"dtype": "float32"}], ids=str)
def test_every_way_to_store_weights(tmp_path, device, storage):
    toy = write_toy(tmp_path / "toy", "qwen2", **storage)
    with device.load(device.build_model(toy)) as engine:
        assert_matches(engine, toy, TOKENS[:8])


def test_residual_values_past_the_range_of_fp16(tmp_path, device):
    toy = write_toy(tmp_path / "toy", "llama", embedding_std=2.0**17)
    tensors = read_tensors(toy)
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = (tensors[name].astype(np.float32) * 2**17).astype(tensors[name].dtype)
    save_file(tensors, toy / "model.safetensors", metadata={"format": "pt"})
    with device.load(device.build_model(toy)) as engine:
        assert_matches(engine, toy, TOKENS[:8])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_padding_of_the_vocabulary_is_never_chosen(tmp_path, device, sign):
    toy = write_toy(tmp_path / "toy", "llama", vocab_size=1001)
    tensors = {name: tensor.astype(np.float32) for name, tensor in read_tensors(toy).items()}
    tensors["model.embed_tokens.weight"][:, 0] = 20
    tensors["lm_head.weight"][:, 0] = -1
    tensors["model.norm.weight"][0] = 1
    tensors["model.norm.weight"] *= sign
    save_file(tensors, toy / "model.safetensors", metadata={"format": "pt"})
    with device.load(device.build_model(toy)) as engine:
        chosen = list(engine.generate([1000], 5))
        logits = assert_matches(engine, toy, [1000, *chosen[:-1]])
    assert (sign * logits < 0).all()
    assert chosen == logits.argmax(axis=1).tolist()


@on("emulator", "gpu")
def test_prompts_that_end_around_chunks_and_pages(tmp_path, device):
    toy, tokens = write_toy(tmp_path / "toy", "qwen3"), toy_tokens(257, 301)
    with device.load(device.build_model(toy, sms=5, **EARLY_SPLIT)) as engine:
        best = assert_matches(engine, toy, tokens).argmax(axis=1)
        for length in PROMPT_LENGTHS:
            assert list(engine.generate(tokens[:length], 1)) == [best[length - 1]], length


@on("emulator", "gpu")
def test_logits_over_several_launches_have_the_bits_of_one(tmp_path, device, monkeypatch):
    out = device.build_model(write_toy(tmp_path / "toy", "qwen3"), sms=4, **EARLY_SPLIT)
    tokens = toy_tokens(first_split_position(out) + 8, 301)
    with device.load(out) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(engine_module, "_LOGITS_BYTES_PER_LAUNCH", 5 * 4 * 301)
            in_parts = engine.logits(tokens)
        assert_same_bits(in_parts, engine.logits(tokens))


@on("host", "gpu")
def test_random_weights_are_the_same_everywhere(tmp_path, device):
    out = device.build_model(write_toy(tmp_path / "toy", "qwen2"))
    with EMULATOR.load(out, "random") as emulator, device.load(out, "random") as engine:
        rounded, logits = emulator.logits(TOKENS[:8]), engine.logits(TOKENS[:8])
        emulator.backend.exact = True
        exact = emulator.logits(TOKENS[:8])
    # Other weights would give an error near 1.4, several hundred times that of rounding.
    assert position_errors(logits, exact).mean() <= 1.25 * position_errors(rounded, exact).mean()
