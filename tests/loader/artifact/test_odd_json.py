"""JSON that no tool would write, in any file of a checkpoint or an artifact, gets a message that names the file."""

import json

import pytest

from tests.support.user import SMALL, assert_refused, build, cli, edit_json, read_json, run, toy

pytestmark = pytest.mark.usefixtures("quick_builds")

ODD = {
    "too deep to parse": "[" * 100_000,
    "too deep to walk": '{"model_type": ' + "[" * 700 + "]" * 700 + "}",
    "too long to convert": '{"vocab_size": ' + "9" * 100_000 + "}",
}
FILES = [
    *("config.json", "generation_config.json", "hf_quant_config.json", "model.safetensors.index.json"),
    *("special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "model-00001-of-00002.safetensors"),
]


@pytest.mark.parametrize("name", FILES)
def test_in_a_checkpoint(tmp_path, name):
    model = toy(tmp_path, shards=2)
    for text in ODD.values():
        length = len(text).to_bytes(8, "little") if name.endswith(".safetensors") else b""
        (model / name).write_bytes(length + text.encode())
        assert_refused(cli("build", model, "--print-key", *SMALL), 1, name)


def test_in_a_manifest(tmp_path):
    manifest = build(toy(tmp_path / "model"), tmp_path / "out") / "manifest.json"
    fields = read_json(manifest)
    huge = [json.dumps(fields | {"kernel": fields["kernel"] | {"page_tokens": size}}) for size in (2**63, 10**400)]
    for text in (*ODD.values(), *huge):
        manifest.write_text(text)
        assert_refused(run(manifest.parent), 1, "manifest.json")


@pytest.mark.parametrize("location", ["\ud800", "a\0"], ids=ascii)
def test_a_recorded_folder_that_cannot_exist(tmp_path, location):
    out = build(toy(tmp_path / "model"), tmp_path / "out")
    edit_json(out / "manifest.json", source={"kind": "folder", "location": location})
    assert_refused(run(out), 1, "no path can have")


def test_the_integer_that_transformers_writes_for_no_limit_is_accepted(tmp_path):
    edit_json(toy(tmp_path) / "tokenizer_config.json", model_max_length=int(1e30))
    assert cli("build", tmp_path, "--print-key", *SMALL).status == 0
