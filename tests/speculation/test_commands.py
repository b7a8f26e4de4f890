"""`--draft` as a user meets it: what a build accepts, where the weights come from, and what is reported."""

import json
import shutil

import pytest

import mpkc
from mpkc.pipeline.job import BuildJob, Options
from runtime_loader.server.metrics import Metrics
from tests.speculation.test_drafters import USUAL
from tests.support.drafters import PROMPT
from tests.support.toys import write_toy
from tests.support.user import assert_refused, cli, edit_json, edit_tensors, succeeds

pytestmark = pytest.mark.usefixtures("quick_builds")

SMALL = "--sms", 2, "--target", "h100"
ASK = "--device", "cpu", "--prompt", "abc", "--raw", "--json", "--max-new-tokens", 9


@pytest.fixture
def model(tmp_path):
    return write_toy(tmp_path / "model", "llama", tokenizer=True)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return {name: USUAL[name](tmp_path_factory.mktemp(name))[:2] for name in ("dflash", "eagle3", "mtp")}


def report(*arguments):
    return succeeds(*arguments).out


def test_run_bench_inspect_verify_and_metrics_know_of_the_drafter(model, tmp_path):
    succeeds(
        "build",
        model,
        "-o",
        out := tmp_path / "out",
        "--draft",
        model,
        "--draft-tokens",
        3,
        "--max-batch",
        1,
        *SMALL,
    )
    plain, drafted = (json.loads(report("run", out, *ASK, "--speculate", mode)) for mode in ("never", "always"))
    assert drafted == plain | {"steps": 3, "drafted_tokens": 6, "accepted_tokens": 6} and plain["steps"] == 9

    timing = "--device", "cpu", "--context", 4, "--new-tokens", 9, "--repeats", 1, "--speculate", "always"
    (result,) = json.loads(report("bench", out, *timing, "--json"))["results"]
    assert (result["steps"], result["accepted_tokens"], result["drafts"]) == (3, 6, 3) and result["ms_per_round"] > 0
    assert "3 steps, 6 accepted tokens" in report("bench", out, *timing)
    assert all(text in report("inspect", out) for text in ("up to 3 drafts", "for the drafter", "mpkc_catch_up"))
    assert "matches" in report("verify", out, "--device", "cpu", "--tokens", 4)

    with mpkc.load(out, "cpu", speculate="always") as engine:
        (metrics := Metrics()).watch(engine)
        list(engine.generate(plain["prompt_token_ids"], 9))
        lines = metrics.render().decode().splitlines()
    assert {"mpkc_steps_total 3.0", "mpkc_drafted_tokens_total 6.0", "mpkc_accepted_tokens_total 6.0"} <= set(lines)


@pytest.mark.parametrize("name", ["eagle3", "mtp"])
@pytest.mark.slow
def test_a_bundle_holds_the_drafter_too(published, tmp_path, name):
    target, draft = published[name]
    target = shutil.copytree(target, tmp_path / "sources/target")
    draft = draft if draft == "mtp" else shutil.copytree(draft, tmp_path / "sources/drafter")
    answers = []
    for bundles in (False, True):
        out = mpkc.build(
            target, tmp_path / "out", draft=draft, sms=2, target="h100", max_batch=1, bundle_weights=bundles
        )
        if bundles:
            shutil.rmtree(tmp_path / "sources")
        with mpkc.load(out, "cpu", speculate="always") as engine:
            generation = engine.submit(PROMPT, max_new_tokens=10)
            answers.append((list(generation), generation.steps))
    assert answers[0] == answers[1] and generation.accepted_tokens


def test_a_drafter_that_changed_or_went_is_named_at_load(model, tmp_path):
    drafter = write_toy(tmp_path / "drafter", "llama")
    succeeds("build", model, "-o", out := tmp_path / "out", "--draft", drafter, "--max-batch", 1, *SMALL)
    edit_json(drafter / "config.json", rope_theta=5.0)
    assert_refused(cli("run", out, *ASK), 1, "The drafter", "rope_theta")
    shutil.rmtree(drafter)
    assert_refused(cli("run", out, *ASK), 1, "The drafter", str(drafter))
    assert json.loads(report("run", out, *ASK, "--weights", "random", "--speculate", "always"))["drafted_tokens"]


@pytest.mark.parametrize(
    ("name", "changes", "phrases"),
    [
        ("dflash", {"hidden_size": 128}, ["hidden_size is 128", "96"]),
        ("dflash", {"vocab_size": 400}, ["vocab_size is 400", "301"]),
        ("dflash", {"num_target_layers": 36}, ["num_target_layers is 36", "5"]),
        (
            "dflash",
            {"dflash_config": {"mask_token_id": 300, "target_layer_ids": [0, 5]}},
            ["target_layer_ids", "0 to 4"],
        ),
        ("dflash", {"dflash_config": {"mask_token_id": 300, "target_layer_ids": [1]}}, ["fc.weight", "[96, 192]"]),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 2]}}, ["mask_token_id"]),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, ["sliding_attention"]),
        ("dflash", {"is_causal": True}, ["is_causal"]),
        ("dflash", {"causal_head": True}, ["causal_head"]),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, ["DFlash2DraftModel"]),
        ("dflash", {"speculators_model_type": "dflash"}, ["speculators_model_type"]),
        ("eagle3", {"hidden_size": 128}, ["hidden_size is 128", "96"]),
        ("eagle3", {"target_hidden_size": 64}, ["target_hidden_size is 64", "96"]),
        ("eagle3", {"num_hidden_layers": 2}, ["num_hidden_layers", "one layer"]),
        ("eagle3", {"draft_vocab_size": 100}, ["shape", "100"]),
        ("eagle3", {"architectures": ["EagleLlamaForCausalLM"]}, ["EagleLlamaForCausalLM"]),
    ],
    ids=str,
)
def test_a_drafter_that_does_not_fit_is_refused_with_what_differs(published, tmp_path, name, changes, phrases):
    target, draft = published[name]
    edit_json((draft := shutil.copytree(draft, tmp_path / "drafter")) / "config.json", **changes)
    assert_refused(cli("build", target, "-o", tmp_path / "out", "--draft", draft), 1, "The drafter", *phrases)
    assert not (tmp_path / "out").exists()


def test_other_wrong_drafters_are_refused(published, model, tmp_path):
    def build(target, draft, *flags):
        return cli("build", target, "-o", tmp_path / "out", "--draft", draft, *flags)

    assert_refused(build(*published["dflash"], "--draft-tokens", 6), 2, "block_size", "5 drafts")
    assert_refused(cli("build", published["dflash"][1], "-o", tmp_path / "out"), 1, "is a drafter", "--draft")
    assert_refused(build(model, "mtp"), 1, "--draft mtp", "llama")
    assert_refused(build(model, tmp_path / "absent"), 1, "The drafter", "absent")
    assert_refused(build(model, write_toy(tmp_path / "wide", "llama", vocab_size=500)), 1, "vocab_size is 500", "301")

    other = write_toy(tmp_path / "other", "llama", tokenizer=True)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_refused(build(model, other), 1, "the token 'a'", "tokenizer")

    headless = shutil.copytree(published["mtp"][0], tmp_path / "headless")
    edit_tensors(headless, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert_refused(build(headless, "mtp"), 1, "mtp.fc.weight")
    edit_json(headless / "config.json", mtp_num_hidden_layers=0)
    assert_refused(build(headless, "mtp"), 1, "mtp_num_hidden_layers")


def test_each_drafter_and_its_drafts_change_the_key():
    drafts = [
        (None, None),
        ("ngram", None),
        ("ngram", 3),
        ("qwen3-0.6b", None),
        ("qwen3-8b-dflash", None),
        ("qwen3-8b-eagle3", None),
    ]
    options = (Options(config_only=True, target="h100", draft=draft, draft_tokens=tokens) for draft, tokens in drafts)
    assert len({BuildJob("qwen3-8b", each).key() for each in options}) == len(drafts)


@pytest.mark.slow
def test_a_round_of_dflash_reads_what_its_shapes_add_up_to(tmp_path):
    """The model's layers, the drafter, and the head twice. The weights of its keys and values are read twice."""
    options = {"config_only": True, "target": "h100", "sms": 4, "max_batch": 1, "compress": False}
    out = mpkc.build("qwen3-8b", tmp_path / "out", draft="qwen3-8b-dflash", **options)
    kernel = json.loads((out / "manifest.json").read_text())["kernel"]
    total = kernel["weight_bytes_per_step"] + sum(
        kernel["drafter"][f"weight_bytes_{x}"] for x in ("per_step", "to_follow")
    )
    assert total == pytest.approx(18_478_723_584 + 5 * 2 * 2 * 1024 * 4096, rel=1e-4)


@pytest.mark.hub
def test_distilgpt2_drafts_for_gpt2_as_in_transformers(tmp_path, quick_builds):
    import torch
    from transformers import AutoModelForCausalLM

    names = "openai-community/gpt2", "distilbert/distilgpt2"
    target, drafter = (AutoModelForCausalLM.from_pretrained(name).bfloat16().float() for name in names)
    out = mpkc.build(names[0], tmp_path / "out", draft=names[1], draft_tokens=3, sms=2, target="h100", max_batch=1)
    with mpkc.load(out, "cpu", speculate="always") as engine:
        engine.backend.exact, prompt = True, engine.tokenizer.encode_raw("The lighthouse keeper looked at the sea and")
        generation = engine.submit(prompt, max_new_tokens=17)
        tokens = [choice.token for choice in generation]

    passes = []
    target.register_forward_hook(lambda *arguments: passes.append(1))
    drafter.generation_config.update(
        num_assistant_tokens=3, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    expected = target.generate(
        torch.tensor([prompt + tokens[:1]]), assistant_model=drafter, max_new_tokens=16, do_sample=False
    )
    assert prompt + tokens == expected[0].tolist() and generation.steps == 1 + len(passes) < 14
