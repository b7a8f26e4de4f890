"""Adapters that PEFT saved, against PEFT's own merge of them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from ml_dtypes import bfloat16
from safetensors.torch import load_file, save_file

from mpkc.frontend import lower_model
from runtime_loader import MpkcError, UsageError
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.weights import merging
from runtime_loader.weights.adapter_files import CONFIG_FILE, TENSOR_FILE
from runtime_loader.weights.sources import find_weights
from tests.frontend.families import test_gemma3, test_glm4_moe_lite, test_gpt_oss, test_qwen3_5
from tests.kernels.test_compression import CASES, SMALL
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, on, write_model_artifact
from tests.support.fake_hub import FakeHub
from tests.support.matching import assert_same_bits
from tests.support.other_toys import write_other_toy
from tests.support.quantized.toys import quantize_toy
from tests.support.toys import toy_tokens, write_toy

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = toy_tokens(3, 256)
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def llama(**changes):
    return lambda to: write_toy(to, "llama", **SMALL | changes)


def other(family, **changes):
    return lambda to: write_other_toy(to, family, **changes)


def train(folder, *, coarse=False, **settings):
    """Saves an adapter with random values, and the model that PEFT merges it into. Returns their folders.

    With `coarse` numbers the product is exact, so that the order of its sum does not matter.
    """
    import peft  # It is slow to import.

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(load_base(folder), config)
    for parameter in (x for x in model.parameters() if x.requires_grad):
        noise = 0.1 * torch.randn_like(parameter)
        parameter.data.copy_((noise * 64).round() / 64 if coarse else (parameter + noise).bfloat16())
    model.save_pretrained(adapter := folder.with_name("adapter"))
    merged = peft.PeftModel.from_pretrained(load_base(folder), adapter).merge_and_unload()
    merged.bfloat16().save_pretrained(folder.with_name("merged"))
    shutil.copy(folder / "config.json", folder.with_name("merged"))
    return adapter, folder.with_name("merged")


def load_base(folder):
    """In FP32, as PEFT would otherwise round some products before it adds them."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_merges_as_peft(out, adapter, merged):
    """Both are rounded to BF16. Sums in another order may round to the next number, and few do."""
    artifact = open_artifact(out)
    sources = [source for origin in artifact.manifest.kernel.origins() for source in origin.sources]

    def values(weights, lora=None):
        checkpoint = find_weights(artifact, weights, lora).tensors
        parts = [source.read_floats(checkpoint).astype(bfloat16).ravel() for source in sources]
        return np.concatenate(parts).astype(np.float32)

    base, ours, theirs = values(None), values(None, adapter), values(merged)
    assert (changed := (theirs != base).sum()) > 90
    np.testing.assert_allclose(ours, theirs, rtol=2**-7, atol=1e-6)
    assert (ours != theirs).sum() <= 0.002 * changed


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = write_toy(tmp_path_factory.mktemp("lora") / "toy", "llama", **SMALL | {"attention_bias": True})
    return folder, EMULATOR.build_model(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {
            "rank_pattern": {"proj": 1, "[qk]_proj": 2},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 20, "^v_proj": 1},
        },
        {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
        {"bias": "all", "target_modules": ["q_proj"]},
        {"lora_bias": True, "target_modules": ["q_proj", "o_proj"]},
        {"target_modules": [], "target_parameters": ["up_proj.weight"], "alpha_pattern": {"up_proj.weight": 2}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_setting(toy, settings, monkeypatch):
    monkeypatch.setattr(merging, "_PRODUCT_AT_ONCE", 5000)
    monkeypatch.setattr(merging, "_SUM_AT_ONCE", 1100)
    assert_merges_as_peft(toy[1], *train(toy[0], **settings))


MODELS = {
    "inputs first": (other("gpt2", n_layer=1), {"fan_in_fan_out": True, "use_dora": True}),
    "fused projections": (other("phi3", num_hidden_layers=1), {"use_dora": True}),
    "experts stored apart": (
        test_glm4_moe_lite.TestGlm4MoeLite.toy.write,
        {"target_modules": ["kv_b_proj"], "rank_pattern": {"experts.down_proj": 2}, **EXPERTS},
    ),
    "interleaved experts": (test_gpt_oss.TestGptOss.toy.write, {"target_modules": [], **EXPERTS}),
    "a vision tower and other prefixes": (test_gemma3.TestGemma3.toy.write, {"target_modules": ["q_proj"]}),
    "the language model alone": (test_qwen3_5.TestQwen35.toy.write, {"modules_to_save": ["norm"]}),
    "a tied head that stays tied": (
        llama(tie_word_embeddings=True),
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


@pytest.mark.parametrize("model", MODELS)
def test_each_way_to_store_a_weight(tmp_path, model):
    write, settings = MODELS[model]
    folder = write(tmp_path / "toy")
    assert_merges_as_peft(EMULATOR.build_model(folder, sms=1), *train(folder, **settings))


def assert_runs_as_merged(device, out, folder):
    adapter, merged = train(folder, coarse=True)
    results = []
    for arguments in ({"weights": folder, "lora": adapter}, {"weights": merged}, {"weights": folder}):
        with device.load(out, **arguments) as engine:
            results.append(engine.logits(TOKENS))
    assert_same_bits(*results[:2])
    assert np.abs(results[0] - results[2]).max() > 0.1


def test_compressed_weights_on_two_ranks(device, tmp_path):
    """The tests of compression compile the same source."""
    write, changes = CASES["two ranks"]
    folder = write(tmp_path / "toy")
    assert_runs_as_merged(device, device.build_model(folder, **ALL_ENTRY_POINTS, **changes, compress=True), folder)


def test_a_build_quantizes_after_merging(device, tmp_path):
    folder = llama()(tmp_path / "toy")
    model = lower_model(open_checkpoint(folder).config(), quantize="int4")
    out = write_model_artifact(folder, model, device.compile(model.graph, device.target(sms=1)))
    assert_runs_as_merged(device, out, folder)


@on("emulator", "gpu")
def test_an_artifact_of_format_1(device, tmp_path, quick_builds):
    out = Path(__file__).parents[2] / "artifacts/v1/artifact"
    assert_runs_as_merged(device, out, shutil.copytree(out / "weights", tmp_path / "toy"))


def test_a_trainer_that_has_an_adapter_updates_an_engine_as_the_manual_says(toy):
    import peft

    adapter = train(toy[0], coarse=True)[0]
    manual = (Path(__file__).parents[3] / "docs/fine-tunes.md").read_text(encoding="utf-8")
    example = next(block for block in manual.split("```") if ".merge_adapter()" in block).removeprefix("python")
    with EMULATOR.load(toy[1]) as engine, EMULATOR.load(toy[1], lora=adapter) as adapted:
        exec(example, {"engine": engine, "model": peft.PeftModel.from_pretrained(load_base(toy[0]), adapter)})
        assert_same_bits(engine.logits(TOKENS), adapted.logits(TOKENS))


def test_an_adapter_on_the_hub(toy, tmp_path, monkeypatch):
    adapter, merged = train(toy[0])
    with FakeHub(tmp_path / "hf_home") as hub:
        hub.add("org/adapter", adapter)
        hub.activate(monkeypatch)
        assert_merges_as_peft(toy[1], "org/adapter", merged)


def test_another_chat_template_beside_it_gets_a_warning(toy, tmp_path, caplog):
    model, adapter = shutil.copytree(toy[0], tmp_path / "toy"), shutil.copytree(train(toy[0])[0], tmp_path / "adapter")
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    for template, warnings in (("{{ messages }}", 0), ("Q: {{ messages }}", 1)):
        (adapter / "chat_template.jinja").write_text(template)
        find_weights(open_artifact(toy[1]), model, adapter)
        assert caplog.text.count("differs from the model's") == warnings


def test_what_cannot_be_merged_is_refused_by_name(toy, tmp_path):
    good, artifact = train(toy[0])[0], open_artifact(toy[1])
    config, tensors = json.loads((good / CONFIG_FILE).read_text()), load_file(good / TENSOR_FILE)
    a, b = (f"base_model.model.model.layers.0.mlp.up_proj.lora_{factor}.weight" for factor in "AB")
    deeper = {name.replace(".0.", ".1."): tensors[name].clone() for name in (a, b)}
    cases = [
        ({"peft_type": "IA3"}, tensors, "'IA3'"),
        ({"peft_type": None}, tensors, "no peft_type"),
        ({"alora_invocation_tokens": [1]}, tensors, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, tensors, "pissa_niter_4"),
        ({"r": 0}, tensors, "r in adapter_config.json"),
        ({"alpha_pattern": {"(": 1}}, tensors, "alpha_pattern in adapter_config.json"),
        ({"r": 8}, tensors, r"lora_A' has the shape \[4, "),
        ({"use_dora": True}, tensors, "lacks lora_magnitude_vector"),
        ({}, {a: tensors[a]}, "lacks lora_B"),
        ({}, {}, "changes none"),
        ({}, tensors | {b: tensors[b][1:]}, "the model that it was trained on"),
        ({}, tensors | {b: tensors[b].sum()}, "the model that it was trained on"),
        ({}, tensors | {b: tensors[b] / 0}, "finite"),
        ({}, tensors | deeper, "'model.layers.1.mlp.up_proj.weight', which this model does not have"),
        ({}, tensors | {"base_model.model.score.weight": torch.ones(2, 96)}, "'score.weight'"),
        ({}, tensors | {"base_model.model.lm_head.weight": torch.ones(305, 96)}, r"\[305, 96\]"),
    ]
    for changes, own, message in cases:
        (tmp_path / CONFIG_FILE).write_text(json.dumps(config | changes), encoding="utf-16")
        save_file(own, tmp_path / TENSOR_FILE)
        with pytest.raises(MpkcError, match=f"^The adapter: .*{message}"):
            find_weights(artifact, None, tmp_path)
    (tmp_path / TENSOR_FILE).rename(tmp_path / "adapter_model.bin")
    wrong = {tmp_path: "Unpickling", toy[0]: "no adapter_config.json", tmp_path / "no": "no folder"}
    for lora, message in (wrong | {good / TENSOR_FILE: "is a file.*adapter_config.json"}).items():
        with pytest.raises(MpkcError, match=message):
            find_weights(artifact, None, lora)
    with pytest.raises(UsageError, match="lora needs the weights"):
        find_weights(artifact, "random", good)


def test_an_adapter_must_not_untie_the_head(tmp_path):
    folder = llama(tie_word_embeddings=True)(tmp_path / "toy")
    artifact = open_artifact(EMULATOR.build_model(folder))
    for settings in (
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
    ):
        with pytest.raises(MpkcError, match="the model ties them"):
            find_weights(artifact, None, train(folder, **settings)[0])


def test_a_matrix_that_is_stored_quantized_is_refused(tmp_path):
    twin, folder = llama(hidden_size=128, intermediate_size=128)(tmp_path / "twin"), tmp_path / "toy"
    quantize_toy(twin, folder, "ct-fp8-channel")
    with pytest.raises(MpkcError, match=r"stores quantized.*--quantize"):
        find_weights(open_artifact(EMULATOR.build_model(folder)), None, train(twin)[0])
