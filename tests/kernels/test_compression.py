"""`--compress` against the same build without it, bit for bit."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime_loader.cuda import spills
from tests.support.devices import ALL_ENTRY_POINTS, on
from tests.support.launches import logits_of
from tests.support.matching import Text, assert_same_bits, prefilled
from tests.support.other_toys import write_other_toy
from tests.support.toys import COMMON_CONFIG, toy_tokens, write_toy

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 20}
CASES = {
    "tied": (lambda to: write_toy(to, "qwen3", tie_word_embeddings=True, **SMALL), {"sms": 4}),
    "experts": (lambda to: write_other_toy(to, "mixtral", **SMALL), {"sms": 2}),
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
