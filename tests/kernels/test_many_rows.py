"""Steps of more rows than a batch holds, and matmuls too wide for one turn, against transformers."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from mpkc.frontend import lower_model
from mpkc.ir.rows import Rows
from mpkc.kernels.matmul.division import Division
from mpkc.kernels.matmul.prefill import FinishMatmul, PrefillMatmulBase
from mpkc.kernels.program import read_program
from mpkc.passes import lower_to_stages
from mpkc.pipeline.target_selection import choose_target
from runtime_loader import Sampling
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.scheduling import scheduler
from tests.frontend.families import test_qwen3_5
from tests.support.devices import EARLY_SPLIT, on
from tests.support.launches import logits_of
from tests.support.matching import Text, assert_batch_matches, assert_prefill_matches, assert_same_bits, prefilled
from tests.support.tour_of_entries import assert_tour_matches
from tests.support.toys import COMMON_CONFIG, toy_tokens, write_toy

QWEN3_8B = Path(__file__).parents[2] / "configs/models/qwen3-8b.json"
CROWD = {"max_batch": 40, "prefill_rows": 512} | EARLY_SPLIT
WITHOUT_WGMMA = {"wgmma": False}
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 1024}
ONE_LAYER = SMALL | {"num_hidden_layers": 1}
SHAPES = {
    "small": SMALL,
    # On 8 SMs, in pairs, its matmuls have both whole items and cut ones. No size is a whole number of strips or groups.
    "cut": ONE_LAYER | {"hidden_size": 1162, "intermediate_size": 1155, "attention_bias": True},
    "many turns": ONE_LAYER | {"intermediate_size": 4300},
}
LENGTHS = (70, 0, 7, 63, 3, 130, 20, 1, 65, 9, 16, 17, 2, 64, 11, 5, 129, 0, 4) * 2
FEW_PROMPTS = (0, 70, *[0] * 31, 130, 0)
"""For the harness, in which a prompt is slow. The split rows lie in both halves of a warp's look at the rows."""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(shape):
        folder = write_toy(tmp_path_factory.mktemp("many") / "toy", "qwen3", **SHAPES[shape])
        return folder, [Text(folder, toy_tokens(n, COMMON_CONFIG["vocab_size"], n)) for n in (600, 140, 141)]

    return write


@pytest.fixture
def changes():
    return {}


@pytest.fixture
def engine(device, shape, changes, written, monkeypatch):
    if shape == "cut":  # It is too small for cuts to pay.
        monkeypatch.setattr(Division, "microseconds", lambda division, width: not division.cuts)
    with device.load(device.build_model(written(shape)[0], sms=8, **CROWD | changes)) as engine:
        yield engine


@pytest.fixture
def texts(shape, written):
    return written(shape)[1]


def prompts_of(texts, lengths):
    return [(texts[row % len(texts)], length) for row, length in enumerate(lengths)]


@pytest.mark.parametrize("shape", ["small"])
def test_a_crowd_decodes_several_steps_in_one_launch(engine, texts, device):
    assert_batch_matches(engine, prompts_of(texts, FEW_PROMPTS if device.name == "host" else LENGTHS), steps=4)


@on("host", "gpu")
@pytest.mark.parametrize("shape", ["small"])
def test_a_row_has_the_same_bits_in_any_crowd(engine, texts):
    with prefilled(engine, prompts_of(texts, FEW_PROMPTS), steps=1) as rows:
        expected = logits_of(engine, rows, 1)
        numbers = [*range(34, 0, -2), 33, 1]
        assert_same_bits(logits_of(engine, [rows[number] for number in numbers], 1), expected[:, numbers])


@pytest.mark.parametrize("shape", ["cut"])
@pytest.mark.parametrize("changes", [{}, WITHOUT_WGMMA], ids=["wgmma", "mma"])
def test_matmuls_that_are_cut_along_their_columns_match(engine, texts, device):
    stages = read_program(open_artifact(engine.artifact.folder), "prefill").graph.stages
    assert sum(isinstance(stage, FinishMatmul) for stage in stages) >= 3
    assert_batch_matches(engine, prompts_of(texts, [0] * 19), steps=2)
    if device.name != "host":
        assert_prefill_matches(engine, texts[0], [33, 65, 130, 200, 257, 500])


@on("host")
@pytest.mark.parametrize("shape", ["cut"])
def test_two_blocks_of_rows_share_the_cut_items(engine, texts):
    assert_prefill_matches(engine, texts[0], [260], steps=1)


@pytest.mark.parametrize("shape", ["many turns"])
def test_a_batch_whose_operand_takes_many_turns_matches(engine, texts):
    assert_batch_matches(engine, prompts_of(texts, [0] * 9))


@on("emulator")
@pytest.mark.parametrize("shape", ["cut"])
def test_the_parts_of_all_tasks_cover_every_item_once_and_pairs_share_their_operands(engine):
    stages = read_program(open_artifact(engine.artifact.folder), "prefill").graph.stages
    for stage in (stage for stage in stages if isinstance(stage, PrefillMatmulBase)):
        for division in map(stage.division, range(1, stage.rows.count + 1, 13)):
            each = [[(x.item, n) for x in division.parts(task) for n in x.strips] for task in range(stage.tasks)]
            items = range(stage.groups * division.blocks)
            assert sorted(pair for own in each for pair in own) == [
                (x, n) for x in items for n in range(division.strips)
            ]
            assert all(division.item(*division.locate(item)) == item for item in items)
            operands = [[(division.locate(item)[1], strip) for item, strip in own] for own in each]
            assert stage.cluster == 2 and operands[::2] == operands[1::2]


@on("host", "gpu")
@pytest.mark.parametrize("shape", ["small"])
def test_steps_that_are_encoded_before_their_tokens_are_known_choose_the_same_tokens(engine, monkeypatch):
    samplings = [Sampling(), Sampling(presence_penalty=2, repetition_penalty=50), Sampling(temperature=1, seed=1)]
    prompts, expect, expected = [toy_tokens(3, 301, n) for n in range(3)], engine.backend.expect, []
    monkeypatch.setattr(engine.backend, "expect", lambda spans: (expected.append(spans), expect(spans)))

    def answers(crowd):
        monkeypatch.setattr(scheduler, "CROWD", crowd)
        with engine.exclusive(0):
            generations = [
                engine.submit(prompt, max_new_tokens=5, sampling=sampling, ignore_eos=True)
                for prompt, sampling in zip(prompts, samplings, strict=True)
            ]
        return [[choice.token for choice in generation] for generation in generations]

    assert answers(crowd=16) == answers(crowd=2) and len(expected) == 4


def test_steps_of_up_to_256_rows_are_cut_alike_and_longer_ones_keep_most_sms_busy():
    target, graph = choose_target("h100", None), lower_model(json.loads(QWEN3_8B.read_text())).graph
    stages = lower_to_stages(replace(graph, rows=Rows("prefill", 2048, 256)), target).stages
    matmuls = [stage for stage in stages if isinstance(stage, PrefillMatmulBase) and stage.segment == 1]
    assert len(matmuls) == 4
    for stage in matmuls:
        cuts = {tuple(tuple(stage.division(rows).parts(task)) for task in range(132)) for rows in range(17, 257, 17)}
        assert len(cuts) == 1
        for division in map(stage.division, range(257, 2049, 53)):
            work = [sum(len(part.strips) for part in division.parts(task)) for task in range(132)]
            assert sum(work) / 132 > 0.65 * max(work)


def test_a_crowd_with_recurrent_state_and_experts_decodes_beside_prompts(device, tmp_path):
    decoding = dict.fromkeys(range(18), (1, 1, 0))
    tour = [decoding, decoding | {18: (20, 1, 0), 19: (1, 1, 0)}, decoding | {18: (1, 1, 0)}]
    folder = test_qwen3_5.TestQwen35Moe.toy.write(tmp_path / "toy")
    with device.load(device.build_model(folder, sms=4, **CROWD)) as engine:
        assert_tour_matches(engine, folder, tour)
