"""Real shapes, real weights and long contexts, which only a GPU runs in reasonable time."""

import json
import os
from contextlib import contextmanager

import pytest

import mpkc
from mpkc.pipeline.tuning import read_tuning, shipped_tunings
from mpkc.targets.plan import Plan
from mpkc.targets.target import presets
from runtime_loader.checkpoint import open_checkpoint
from tests.support.devices import GPU, first_split_position
from tests.support.launches import (
    has_prefill_kernel,
    logits_of,
)
from tests.support.matching import (
    PROMPT_LENGTHS,
    Text,
    assert_batch_matches,
    assert_matches,
    assert_prefill_matches,
    assert_same_bits,
    prefilled,
)
from tests.support.other_toys import write_other_toy
from tests.support.quantized.toys import quantize_toy
from tests.support.ranks import delay_rank
from tests.support.steps import assert_step_matches, mixed_step
from tests.support.toys import FAMILIES, toy_tokens, write_toy

pytestmark = pytest.mark.gpu

CUTS = pytest.mark.parametrize("preset", ["qwen3-8b", "qwen2.5-0.5b"])


def assert_prefills_and_batches_match(engine, folder, tokens):
    text, other = Text(folder, tokens, "cuda"), Text(folder, tokens[:300][::-1], "cuda")
    longest = len(tokens) - 8
    for chunk in (None, 200):
        assert_prefill_matches(engine, text, PROMPT_LENGTHS, chunk, steps=8)
        assert_prefill_matches(engine, text, [longest], chunk, steps=8)
    prompts = [(text, longest), *((each, n) for each in (other, text) for n in PROMPT_LENGTHS[::-1])]
    for rows in (2, 8, 9, 16):
        assert_batch_matches(engine, prompts[:rows], steps=8)
    with prefilled(engine, prompts[:16], steps=4) as rows:
        assert_same_bits(logits_of(engine, rows[:2], 4), logits_of(engine, rows, 4)[:, :2])


@contextmanager
def two_layer_cut(folder, preset, **changes):
    config = json.loads(presets()[preset].read_text()) | {"num_hidden_layers": 2} | changes
    if (family := config["model_type"]) == "gemma3_text":
        # One layer of each kind.
        config |= {"sliding_window_pattern": 2, "rope_scaling": None}
    try:
        yield (write_toy if family in FAMILIES else write_other_toy)(folder, family, **config), config["vocab_size"]
    finally:
        # pytest keeps the folders of its last sessions, and this file takes gigabytes.
        (folder / "model.safetensors").unlink(missing_ok=True)


@CUTS
def test_a_two_layer_cut_matches(tmp_path, preset):
    with two_layer_cut(tmp_path / "cut", preset) as (cut, vocabulary), GPU.load(out := GPU.build_model(cut)) as engine:
        assert_matches(engine, cut, toy_tokens(first_split_position(out) + 70, vocabulary), "cuda")


@CUTS
def test_a_two_layer_cut_matches_in_prefills_and_batches(tmp_path, preset):
    """A smaller vocabulary keeps the reference quick at so many positions."""
    with two_layer_cut(tmp_path / "cut", preset, vocab_size=16_001) as (cut, vocabulary):
        out = mpkc.build(cut, tmp_path / "out", max_batch=16)
        with GPU.load(out) as engine:
            tokens = toy_tokens(first_split_position(out, "batch") + 70, vocabulary)
            assert_prefills_and_batches_match(engine, cut, tokens)


@pytest.mark.parametrize("name", [name for name in shipped_tunings() if read_tuning(name).plan != Plan()])
def test_a_two_layer_cut_matches_with_its_shipped_tuning(tmp_path, name):
    tuning = read_tuning(name)
    if GPU.target().sms != tuning.subject.sms:
        pytest.skip("it is for another number of SMs")
    with two_layer_cut(tmp_path / "cut", name.removesuffix("-h100"), vocab_size=16_001) as (cut, vocabulary):
        out = GPU.build_model(cut, plan=tuning.plan)
        with GPU.load(out) as engine:
            assert_matches(engine, cut, toy_tokens(first_split_position(out) + 70, vocabulary), "cuda")


@pytest.mark.parametrize("variant", ["awq", "fp8-block"])
def test_a_quantized_two_layer_cut_matches(tmp_path, variant):
    with two_layer_cut(tmp_path / "cut", "qwen3-0.6b", vocab_size=16_001) as (cut, vocabulary):
        out = mpkc.build(quantize_toy(cut, tmp_path / "quantized", variant), tmp_path / "out", max_batch=16)
        with GPU.load(out) as engine:
            assert_matches(engine, cut, tokens := toy_tokens(300, vocabulary), "cuda")
            assert_prefills_and_batches_match(engine, cut, tokens)


def test_a_long_context_matches(tmp_path):
    """With one group of heads, every SM takes a split, and the first ones take two pieces each."""
    toy = write_toy(tmp_path / "toy", "qwen3", num_key_value_heads=1, head_dim=64, max_position_embeddings=16384)
    tokens = toy_tokens(9000, 301)
    with GPU.load(mpkc.build(toy, tmp_path / "out", max_batch=16)) as engine:
        assert_matches(engine, toy, tokens, "cuda")
        assert_prefills_and_batches_match(engine, toy, tokens)


@pytest.fixture(params=[1, 2, 4, 8], ids=lambda ranks: f"{ranks} ranks")
def smollm2(tmp_path, request):
    model = os.environ.get("MPKC_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    options = {"gpus": request.param, "sms": GPU.target(gpus=request.param).sms, "max_batch": 16}
    with GPU.load(mpkc.build(model, tmp_path / "out", **options)) as engine:
        yield engine, open_checkpoint(model).weight_files()["model.safetensors"].parent


@pytest.mark.hub
def test_smollm2_answers_matches_and_repeats(smollm2):
    engine, folder = smollm2
    prompt = engine.tokenizer.encode_chat([{"role": "user", "content": "Why is the sky blue?"}])
    answer = list(engine.generate(prompt, 512 - len(prompt), ignore_eos=True))
    assert "scatter" in engine.tokenizer.decode(answer[:100])
    assert answer[1:] == engine.logits(prompt + answer[:-1], prefill=len(prompt)).argmax(axis=1).tolist()

    logits = assert_matches(engine, folder, prompt + answer, "cuda")
    for _ in range(20):
        assert_same_bits(engine.logits(prompt + answer), logits)
    if len(engine.backend.ranks) > 1:
        delay_rank(engine, 1)
        assert_same_bits(engine.logits(prompt + answer[:50]), logits[: len(prompt) + 50])


@pytest.mark.hub
def test_smollm2_matches_in_prefills_and_batches(smollm2):
    engine, folder = smollm2
    diary = "".join(f"On day {n} the keeper counted {n * 37 % 101} ships and wrote it down. " for n in range(200))
    tokens = engine.tokenizer.encode_raw(diary)[:2200]
    assert len(tokens) - 8 > has_prefill_kernel(engine)
    assert_prefills_and_batches_match(engine, folder, tokens)


@pytest.mark.hub
def test_smollm2_matches_in_every_row_of_a_mixed_step(smollm2):
    engine, folder = smollm2
    lines = ("Train {0} leaves platform {1}. ", "On day {0} the keeper counted {1} ships. ")
    stories = ("".join(line.format(n, n * 37 % 101) for n in range(30)) for line in lines)
    texts = [Text(folder, engine.tokenizer.encode_raw(story)[:180], "cuda") for story in stories]
    for long_prompts in (True, False):
        assert_step_matches(engine, mixed_step(texts, long_prompts))
