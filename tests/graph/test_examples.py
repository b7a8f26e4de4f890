"""The examples run as they stand, and a decoder of one's own builds and matches transformers."""

import re
import runpy
from importlib import metadata

import pytest
import torch
import transformers

import mpkc
from mpkc.frontend.model import REGISTERED
from tests.support.devices import on
from tests.support.matching import Text, assert_batch_matches, assert_matches, assert_prefill_matches
from tests.support.toys import toy_tokens
from tests.support.user import ROOT, assert_refused, cli, edit_json, succeeds

NEOX = ROOT / "examples/gpt_neox.py"


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("feed_forward", "same bits: True"), ("lora_search", "ms, and untuned"), ("torch_compile", "1 kernel")],
)
def test_an_example_runs(capsys, name, phrase):
    torch.compiler.reset()
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    printed = capsys.readouterr().out
    assert phrase in printed and float(re.search(r"Relative error: (.*)", printed)[1]) < 0.02


@pytest.fixture
def neox(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 2}
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=301, **sizes))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.15 if parameter.ndim > 1 else 0.7)
    model.bfloat16().save_pretrained(tmp_path / "neox")
    yield tmp_path / "neox"
    REGISTERED.clear()


@on("emulator")
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_registered_decoder_builds_and_matches(device, neox, tmp_path, quick_builds, gpus):
    assert_refused(cli("build", neox, "-o", tmp_path / "out"), 1, "gpt_neox")
    succeeds("build", neox, "-o", tmp_path / "out", "--plugin", NEOX, "--sms", 3, "--gpus", gpus)
    text = Text(neox, toy_tokens(40, 301))
    with device.load(tmp_path / "out") as engine:
        assert_matches(engine, neox, text.tokens)
        assert_prefill_matches(engine, text, [30], steps=8)
        assert_batch_matches(engine, [(text, 0), (text, 20)], steps=8)
    edit_json(neox / "config.json", layer_norm_eps=0.1)
    with pytest.raises(mpkc.MpkcError, match="another model: layer_norm_eps"):
        device.load(tmp_path / "out", neox)


def test_an_installed_decoder_is_found_by_its_entry_point(neox, monkeypatch):
    point = metadata.EntryPoint("gpt_neox", "gpt_neox", "mpkc.decoders")
    monkeypatch.setattr(metadata, "entry_points", metadata.EntryPoints([point]).select)
    monkeypatch.syspath_prepend(NEOX.parent)
    assert len(succeeds("build", neox, "--print-key").out.strip()) == 64


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("return config['absent']", "config.json has no key: 'absent'"),
        ("return 1 / 0", "ZeroDivisionError"),
        ("return None", "a vector of logits"),
        ("return g.weight('w', [1.0, 2.0])", "as shapes"),
        ("return g.input('x', 4)", "cannot feed a token loop"),
        ("return (", "failed with SyntaxError"),
    ],
)
def test_a_faulty_decoder_is_a_clear_error(neox, tmp_path, body, phrase):
    (plugin := tmp_path / "plugin.py").write_text(
        f"import mpkc\n@mpkc.register_decoder('gpt_neox')\ndef f(g, config):\n  {body}"
    )
    assert_refused(cli("build", neox, "-o", tmp_path / "out", "--plugin", plugin), 1, phrase)


def test_a_built_in_family_cannot_be_replaced():
    with pytest.raises(mpkc.UsageError, match="not built in"):
        mpkc.register_decoder("llama")
