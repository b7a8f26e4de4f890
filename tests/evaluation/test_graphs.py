"""The evaluator of ops. The frontend's tests compare it with transformers for each dense family."""

import pytest

from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from runtime_loader.checkpoint import open_checkpoint
from tests.support.graph_interpreter import read_tensors, run_decoder
from tests.support.hybrid import Hybrid
from tests.support.matching import EXACT_ERROR
from tests.support.other_toys import MIXTURES, write_other_toy
from tests.support.toys import toy_tokens


@pytest.mark.parametrize("family", MIXTURES)
def test_routes_and_experts_are_those_of_transformers(tmp_path, family):
    toy, tokens = write_other_toy(tmp_path / "toy", family), toy_tokens(12, 301)
    logits = run_decoder(lower_model(open_checkpoint(toy).config()).graph, read_tensors(toy), tokens)
    assert run_reference(toy, tokens).compare(logits).mean_error <= EXACT_ERROR


def test_a_folders_own_op_and_several_bodies_compute_what_transformers_does(tmp_path):
    model, tokens = Hybrid(), toy_tokens(12, 301)
    toy = model.write(tmp_path / "toy")
    logits = run_decoder(model.graph(), read_tensors(toy), tokens)
    assert run_reference(toy, tokens).compare(logits).mean_error <= EXACT_ERROR
