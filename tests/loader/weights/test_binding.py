"""A checkpoint's tensors are checked against those that a model reads."""

import logging

import pytest
from safetensors.numpy import save_file

from runtime_loader.checkpoint import TensorInfo, open_checkpoint
from runtime_loader.errors import MpkcError
from runtime_loader.weights import binding
from runtime_loader.weights.binding import check_ties
from runtime_loader.weights.containers import Expected
from tests.support.graph_interpreter import read_tensors
from tests.support.toys import write_toy

EMBEDDINGS, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
BODY = {EMBEDDINGS: (5, 4), NORM: (4,)}
UNTIED = BODY | {HEAD: (5, 4)}
TIED = {HEAD: EMBEDDINGS}


def stored(shapes, dtype="BF16"):
    return {name: TensorInfo(dtype=dtype, shape=shape, file="model.safetensors") for name, shape in shapes.items()}


def check_tensors(shapes, infos, tied):
    binding.check_tensors({name: Expected(shape) for name, shape in shapes.items()}, infos, tied)


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, logger="mpkc")
    return caplog


@pytest.mark.parametrize(
    "infos",
    [
        stored(BODY),
        stored(UNTIED),
        stored(BODY) | stored({NORM: (4,)}, "F32"),
        stored(BODY | {"model.layers.0.self_attn.rotary_emb.inv_freq": (2,)}),
    ],
)
def test_accepted_in_silence(notices, infos):
    check_tensors(BODY, infos, TIED)
    assert notices.messages == []


@pytest.mark.parametrize(
    ("expected", "infos", "tied", "message"),
    [
        (UNTIED, stored(BODY), {}, "'lm_head.weight'.*tie_word_embeddings"),
        (UNTIED, {}, {}, r"embed_tokens.weight' \(and 2 more\).*complete checkpoint"),
        (BODY, stored({HEAD: (5, 4), NORM: (4,)}), TIED, "embed_tokens.weight'.*tied to 'lm_head.weight'"),
        (BODY, stored(BODY | {NORM: (3,)}), TIED, r"norm.weight' has shape \[3\].*\[4\]"),
        (BODY, stored(BODY, "F8_E4M3"), TIED, "embed_tokens.weight' has type F8_E4M3.*BF16, F16, F32"),
    ],
)
def test_refusal_names_the_tensor(expected, infos, tied, message):
    with pytest.raises(MpkcError, match=message):
        check_tensors(expected, infos, tied)


@pytest.mark.parametrize("dtype", ["F16", "F32"])
def test_one_notice_of_rounding(notices, dtype):
    check_tensors(UNTIED, stored(UNTIED, dtype), {})
    assert notices.messages == [f"The checkpoint's {dtype} matrices will be rounded to BF16."]


def test_one_notice_of_ignored_tensors(notices):
    check_tensors(BODY, stored(BODY | {"a\n.bias": (4,), "score.weight": (2, 4)}), TIED)
    assert notices.messages == ["The model ignores the checkpoint's tensor 'a\\n.bias' (and 1 more)."]


def test_a_stored_copy_of_a_tied_tensor_must_equal_it(tmp_path):
    tensors = read_tensors(write_toy(tmp_path, "llama", vocab_size=1500, tie_word_embeddings=True))

    def check_with(extra):
        save_file(tensors | extra, tmp_path / "model.safetensors")
        with open_checkpoint(tmp_path) as checkpoint:
            check_ties(TIED, checkpoint)

    head = tensors[EMBEDDINGS].copy()
    check_with({})
    check_with({HEAD: head})
    head[-1, -1] += 1
    with pytest.raises(MpkcError, match=r"lm_head\.weight.*different values"):
        check_with({HEAD: head})
