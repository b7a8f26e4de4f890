"""The GPU backend under MPI. On a GPU all processes share the first, and take turns on it."""

import os
import pickle
from importlib.util import find_spec

import pytest

import mpkc
from mpkc.oracle import Reference, run_reference
from runtime_loader.checkpoint import open_checkpoint
from tests.support.devices import ALL_ENTRY_POINTS, GPU, on
from tests.support.hosts import build_for_hosts
from tests.support.matching import assert_same_bits
from tests.support.mpi import run_job
from tests.support.rank_program import results, tokens_for
from tests.support.toys import write_toy
from tests.support.user import edit_tensors

SMOLLM2 = os.environ.get("MPKC_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def in_processes(device, folder, count, out):
    program = "-m", "tests.support.rank_program", device.name, folder / "results", out
    outcome = run_job(folder, (count, *program))
    assert outcome.status == 0, outcome.out + outcome.err
    return pickle.loads((folder / "results").read_bytes())[0]


def assert_as_in_one_process(device, folder, out):
    if device.name == "gpu" and not find_spec("nvshmem"):
        pytest.skip("needs the extra [cluster]")
    logits, choices = in_processes(device, folder, 2, out)
    with device.load(out) as engine:
        expected_logits, expected_choices = results(engine, device.name)
    assert_same_bits(logits, expected_logits)
    assert choices == expected_choices


def assert_match(logits, folder):
    tokens, prefill = tokens_for("gpu")
    whole = run_reference(folder, tokens)
    print(comparison := Reference(whole.logits[prefill:], whole.bf16_errors[prefill:]).compare(logits))
    assert comparison.matches


@on("host", "gpu")
def test_two_processes_give_the_bits_of_two_ranks(device, tmp_path):
    """Every other column of the embeddings is tiny, so a rank's lookups need the other's spills."""

    def spread(tensors):
        tensors["model.embed_tokens.weight"][:, ::2] *= 2.0**-40

    model = write_toy(tmp_path / "toy", "llama", num_hidden_layers=1, tie_word_embeddings=True)
    edit_tensors(model, spread)
    out = device.build_model(model, sms=1, gpus=2, compress=True, max_batch=2, prefill_rows=256)
    assert_as_in_one_process(device, tmp_path, out)


@pytest.mark.gpu
def test_two_hosts_of_two_ranks_match(tmp_path):
    model = write_toy(tmp_path / "toy", "llama")
    logits, _ = in_processes(GPU, tmp_path, 4, build_for_hosts(GPU, model, 2, gpus=2, **ALL_ENTRY_POINTS))
    assert_match(logits, model)


@pytest.mark.gpu
@pytest.mark.hub
def test_smollm2_in_two_processes_gives_the_bits_of_two_ranks(tmp_path):
    out = mpkc.build(SMOLLM2, tmp_path / "out", gpus=2, sms=GPU.target(gpus=2).sms, max_batch=16)
    assert_as_in_one_process(GPU, tmp_path, out)


@pytest.mark.gpu
@pytest.mark.hub
def test_smollm2_on_two_hosts_matches(tmp_path):
    logits, _ = in_processes(GPU, tmp_path, 2, mpkc.build(SMOLLM2, tmp_path / "out", hosts=2, max_batch=16))
    assert_match(logits, open_checkpoint(SMOLLM2).weight_files()["model.safetensors"].parent)
