"""Processes under MPI give what one process gives."""

import json
import shutil
import sys

import pytest

import mpkc
from tests.support.cluster_program import OPTIONS, answers
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR
from tests.support.hosts import build_for_hosts
from tests.support.hybrid import Hybrid
from tests.support.lively import LivelyToy
from tests.support.mpi import run_job
from tests.support.rounds import build_with_drafter
from tests.support.toys import toy_config, write_toy
from tests.support.user import answer, assert_refused, cli, read_json, succeeds, toy

pytestmark = pytest.mark.slow

EXPERTS = toy_config("qwen3_moe", num_hidden_layers=3, moe_intermediate_size=128, num_experts=6, num_experts_per_tok=2)
TOYS = {
    "dense": lambda folder: write_toy(folder, "qwen3", num_hidden_layers=3, tie_word_embeddings=True),
    "experts": LivelyToy(EXPERTS).write,
    "recurrent": Hybrid("ccac").write,
}
SMALL = {"sms": 1, **ALL_ENTRY_POINTS}
RUN = "-m", "mpkc", "run"
HELLO = "--device", "cpu", "--prompt", "hello", "--json", "--max-new-tokens", 6


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    found = {}
    for name, write in TOYS.items():
        folder = write(tmp_path_factory.mktemp("cluster") / name)
        with EMULATOR.load(build_for_hosts(EMULATOR, folder, 1, **SMALL), **OPTIONS) as engine:
            engine.backend.exact = True
            found[folder] = answers(engine)
    return found


def test_hosts_and_ranks_give_the_tokens_of_one_process(in_one_process, tmp_path):
    for hosts, ranks in (2, 1), (3, 1), (2, 2):
        artifacts = [build_for_hosts(EMULATOR, folder, hosts, gpus=ranks, **SMALL) for folder in in_one_process]
        program = "-m", "tests.support.cluster_program", "cpu", tmp_path / "results", *artifacts
        outcome = run_job(tmp_path, (hosts * ranks, *program))
        assert outcome == (0, "", "")
        for found, expected in zip(read_json(tmp_path / "results"), in_one_process.values(), strict=True):
            assert found == expected | {"scores": pytest.approx(expected["scores"], abs=1e-4)}, (hosts, ranks)
            assert found["cached"] == 64


def test_a_drafter_works_with_a_process_a_rank(tmp_path):
    model, drafter = toy(tmp_path / "model", num_hidden_layers=1), toy(tmp_path / "drafter", num_hidden_layers=1)
    out, flags = (
        build_with_drafter(EMULATOR, model, drafter, 2, gpus=2, sms=1),
        ("--weights", model, "--speculate", "always"),
    )
    outcome = run_job(tmp_path, (2, *RUN, out, *HELLO, *flags))
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out) == answer(out, *flags) and json.loads(outcome.out)["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({}, None),
        ({"OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "1"}, "extra [cluster]"),
        ({"PMI_SIZE": "2"}, "extra [cluster]"),
    ],
)
def test_only_several_processes_need_mpi(chat_model, monkeypatch, variables, phrase):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for module in ("mpi4py", "nvshmem"):
        monkeypatch.setitem(sys.modules, module, None)
    outcome = cli("run", chat_model.with_name("whole"), *HELLO)
    assert (outcome.status, phrase is None or phrase in outcome.err) == (bool(phrase), True), outcome.err


def test_process_0_alone_prints(chat_model, tmp_path):
    outcome = run_job(tmp_path, (2, *RUN, chat_model, *HELLO))
    assert (
        outcome.status == 0
        and json.loads(outcome.out)["token_ids"] == answer(chat_model.with_name("whole"))["token_ids"]
    )
    assert outcome.err.count("Weights:") == 1 and "ignores" not in outcome.err


def test_processes_that_do_not_fit_together_are_refused_before_the_weights(chat_model, tmp_path):
    program = """
import sys, numpy, mpkc, runtime_loader.cluster.seating as seating
from mpi4py.MPI import COMM_WORLD as comm
hosts, whole = sys.argv[1:]
def attempt(out, **options):
    try:
        mpkc.load(out, "cpu", comm=comm, **options)
    except mpkc.MpkcError as error:
        (message,) = set(comm.allgather(str(error)))
        comm.rank or print(message.replace("\\n", " "))
attempt(whole)
attempt([hosts, whole][comm.rank])
attempt([hosts, "./missing"][comm.rank])
attempt(hosts, max_batch=9)
attempt(hosts, weights=[None, "./missing"][comm.rank])
digest, seating._source_digest = seating._source_digest, lambda: str(comm.rank)
attempt(hosts)
seating._source_digest = digest
with mpkc.load(hosts, "cpu", comm=comm) as engine:
    try:
        engine.update_weights({"model.norm.weight": numpy.ones(96, "f")})
    except mpkc.UsageError as error:
        messages = comm.gather(str(error))
        comm.rank or print(*messages, sep="\\n")
"""
    outcome = run_job(tmp_path, (2, "-c", program, chat_model, chat_model.with_name("whole")))
    expected = [
        "There are 2 processes, and the artifact was built with hosts=1 gpus=1. Start 1",
        "has another artifact than process 0",
        "is not an artifact",
        "max_batch is 9",
        "missing",
        "has another version of mpkc",
        "needs all ranks in one process",
        "Only process 0 has the engine",
    ]
    assert outcome.status == 0, outcome.err
    for line, phrase in zip(outcome.out.splitlines(), expected, strict=True):
        assert phrase in line and line.startswith("Process 1 on ") == any(
            x in phrase for x in ("not an", "other", "miss")
        )


@pytest.mark.parametrize(
    ("processes", "flags", "message"), [(3, HELLO, "There are 3 processes"), (2, HELLO[:2], "There is no prompt")]
)
def test_a_refused_command_ends_the_job_with_one_message(chat_model, tmp_path, processes, flags, message):
    outcome = run_job(tmp_path, (processes, *RUN, chat_model, *flags))
    assert outcome.status == 2 and outcome.err.count("Error: ") == outcome.err.count(message) == 1, outcome.err


def test_a_host_reads_only_its_own_shards(tmp_path):
    model = write_toy(tmp_path / "model", "qwen3", num_hidden_layers=2, shards=25, tokenizer=True)
    out, shards = build_for_hosts(EMULATOR, model, 2, sms=1), read_json(model / "model.safetensors.index.json")
    programs = []
    for host, foreign in enumerate([("layers.0.", "embed_tokens"), ("layers.1.", "lm_head", "model.norm")]):
        own = shutil.copytree(model, tmp_path / f"host {host}")
        for name, file in shards["weight_map"].items():
            if any(part in name for part in foreign):
                (own / file).unlink()
        programs.append((1, *RUN, out, "--weights", own, *HELLO))
    outcome = run_job(tmp_path, *programs)
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out)["token_ids"] == answer(build_for_hosts(EMULATOR, model, 1, sms=1))["token_ids"]


def test_one_process_refuses_several_hosts_but_inspects_and_verifies_them(chat_model, tmp_path):
    assert_refused(cli("run", chat_model, *HELLO), 2, "--hosts 2", "mpirun -n 2")
    assert_refused(cli("tune", chat_model, "--predict", "-o", tmp_path / "tuning"), 2, "one host")
    with pytest.raises(mpkc.UsageError, match="communicator of mpi4py"):
        mpkc.load(chat_model, comm=2)
    assert "no deadlock" in succeeds("verify", chat_model).out
    (target,) = json.loads(succeeds("inspect", chat_model, "--json").out)["targets"]
    assert [(host["layers"], host["processes"]) for host in target["hosts"]] == [([1, 1], [0, 0]), ([0, 0], [1, 1])]
    assert target["predicted_step_ms"] == pytest.approx(sum(host["predicted_step_ms"] for host in target["hosts"]))
    text = succeeds("inspect", chat_model).out
    assert (text.count("\nPer GPU"), text.count("\nPredicted")) == (2, 3) and "layers 1 to 1" in text
