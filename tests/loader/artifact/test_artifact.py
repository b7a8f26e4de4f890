"""Opening an artifact: damage is refused, weights are found in order, and the compiler stays out of it."""

import json
import shutil

import pytest

from runtime_loader.artifact.manifest import FORMAT_VERSION
from tests.support.user import (
    answer,
    assert_refused,
    build,
    cli,
    cut,
    edit_json,
    edit_tensors,
    finish,
    read_json,
    run,
    start_python,
    succeeds,
    toy,
    toy_artifact,
)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def list_file(out, name):
    files = read_json(out / "manifest.json")["files"]
    edit_json(out / "manifest.json", files=files | {name: files["config.json"]})


DAMAGE = {
    f"format version {FORMAT_VERSION + 1}": lambda out: edit_json(
        out / "manifest.json", format_version=FORMAT_VERSION + 1, kernel="of a new kind"
    ),
    "not valid JSON": lambda out: cut(out / "manifest.json"),
    "damaged at kernel": lambda out: edit_json(out / "manifest.json", kernel={}),
    "lists no kernel.cubin": lambda out: edit_json(out / "manifest.json", files={}),
    "kernel.cubin' has": lambda out: cut(out / "kernel.cubin"),
    "kernel.cubin' does not have the SHA-256": lambda out: flip_last_byte(out / "kernel.cubin"),
    "tokenizer.json' is missing": lambda out: (out / "tokenizer.json").unlink(),
    "weights/config.json' does not have": lambda out: flip_last_byte(out / "weights/config.json"),
    "model.safetensors' has": lambda out: cut(out / "weights/model.safetensors"),
    "not a path inside": lambda out: list_file(out, "../model/config.json"),
}


@pytest.mark.parametrize("phrase", DAMAGE)
def test_damage_is_named(tmp_path, phrase):
    out = toy_artifact(tmp_path, bundle_weights=True)
    DAMAGE[phrase](out)
    for outcome in (run(out), cli("inspect", out), cli("verify", out)):
        assert_refused(outcome, 1, phrase)


def test_another_builds_cubin_is_refused(tmp_path, quick_builds):
    out = toy_artifact(tmp_path)
    shutil.copy(build(tmp_path / "model", tmp_path / "other", sms=2) / "kernel.cubin", out)
    assert_refused(run(out), 1, "kernel.cubin", "manifest")


def test_verify_hashes_bundled_weights(tmp_path):
    out = toy_artifact(tmp_path, bundle_weights=True)
    assert "agree" in succeeds("verify", out, "--no-logits").out
    flip_last_byte(out / "weights/model.safetensors")
    assert_refused(cli("verify", out, "--no-logits"), 1, "model.safetensors", "SHA-256")


def test_a_missing_capability_says_rebuild(tmp_path):
    manifest = toy_artifact(tmp_path) / "manifest.json"
    edit_json(manifest, kernel=read_json(manifest)["kernel"] | {"capabilities": ["logits"]})
    assert_refused(run(manifest.parent), 1, "not generate", "Rebuild")


def test_weights_are_the_flag_then_the_bundle_then_the_recorded_folder(tmp_path):
    plain, model, tuned = toy_artifact(tmp_path), tmp_path / "model", toy(tmp_path / "tuned", seed=1)
    bundle = build(model, tmp_path / "bundle", bundle_weights=True)
    edit_json(bundle / "manifest.json", source={"kind": "folder", "location": str(tuned)})
    assert answer(bundle) == answer(plain) != answer(bundle, "--weights", tuned) == answer(plain, "--weights", tuned)
    for chosen, out, flags in (
        (tuned, bundle, ("--weights", tuned)),
        (bundle / "weights", bundle, ()),
        (model, plain, ()),
    ):
        assert f"Weights: folder '{chosen}'" in run(out, "--max-new-tokens", 1, *flags).err


def test_lost_weights_list_the_places_tried(tmp_path):
    out = toy_artifact(tmp_path)
    shutil.rmtree(tmp_path / "model")
    assert_refused(run(out), 1, "--weights: not given", "none bundled", str(tmp_path / "model"), "--bundle-weights")


def test_given_weights_bring_their_template_and_end_tokens(tmp_path):
    out, tuned = toy_artifact(tmp_path), toy(tmp_path / "tuned", seed=1, dtype="float32", shards=3)
    (tuned / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    edit_json(tuned / "generation_config.json", eos_token_id=list(range(301)))
    result = answer(out, "--weights", tuned)
    assert result == answer(build(tuned, tmp_path / "own"))
    assert (len(result["prompt_token_ids"]), result["finish_reason"]) == (8, "stop")


@pytest.mark.parametrize(
    "change",
    [{"rope_theta": 5e5}, {"rms_norm_eps": 1e-5}, {"hidden_act": "gelu"}, {"num_hidden_layers": 3}, {"mlp_bias": True}],
    ids=str,
)
def test_weights_that_compute_something_else_are_refused(tmp_path, change):
    out = toy_artifact(tmp_path)
    changed = toy(tmp_path / "model", **change)
    for flags in ((), ("--weights", changed)):
        assert_refused(run(out, *flags), 1, "another model", *change)


def test_weights_that_lack_a_tensor_are_refused(tmp_path):
    out = toy_artifact(tmp_path)
    edit_tensors(tmp_path / "model", lambda tensors: tensors.pop("model.norm.weight"))
    assert_refused(run(out), 1, "model.norm.weight")


def test_random_weights_are_seeded_and_need_no_checkpoint(tmp_path):
    out = toy_artifact(tmp_path)
    real = answer(out)
    shutil.rmtree(tmp_path / "model")
    assert answer(out, "--weights", "random") == answer(out, "--weights", "random") != real


def test_running_loads_neither_the_compiler_nor_nvrtc_nor_torch(tmp_path):
    script = """
import json, sys
import runtime_loader
assert "mpkc" not in sys.modules
from mpkc.cli import cli
cli.main(sys.argv[1:], standalone_mode=False)
print(json.dumps({"modules": list(sys.modules), "maps": open("/proc/self/maps").read()}))
"""
    arguments = "run", toy_artifact(tmp_path), "--prompt", "hello", "--max-new-tokens", 2, "--json"
    outcome = finish(start_python("-c", script, *arguments))
    result, process = map(json.loads, outcome.out.splitlines())
    assert len(result["token_ids"]) == 2
    unwanted = ("mpkc.passes", "mpkc.codegen", "mpkc.frontend", "mpkc.pipeline", "torch", "transformers", "cupy")
    assert not [name for name in process["modules"] if name.startswith(unwanted)]
    assert "libnvrtc" not in process["maps"]
