"""The programs of a round: what their proofs add to a model's, their attention, and a wait that never ends."""

from dataclasses import replace

import numpy as np
import pytest

from mpkc.frontend.kv_cache import with_cache_dtype
from mpkc.ir.schedule import Run, Signal
from mpkc.ir.verify_schedule import ScheduleError, verify_schedule
from mpkc.kernels.attention.tasks import Attend
from mpkc.kernels.drafting.reference import look_up
from mpkc.kernels.program import read_program
from mpkc.oracle import Reference, run_reference
from mpkc.pipeline.compiler import lower_entry_points
from runtime_loader.errors import KernelError
from tests.frontend.families import test_gpt_oss
from tests.speculation.test_drafters import USUAL
from tests.support.damage import find_tasks, splice
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, EMULATOR, on, write_model_artifact
from tests.support.lively import LivelyToy
from tests.support.rounds import build_with_drafter, run_rounds, with_drafter
from tests.support.toys import toy_config, toy_tokens, write_toy

TARGET = EMULATOR.target(sms=8, **ALL_ENTRY_POINTS, **EARLY_SPLIT)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    model, _ = with_drafter(*USUAL["eagle3"](tmp_path_factory.mktemp("eagle3"))[:2])
    return {entry.schedule.name: entry.schedule for entry in lower_entry_points(model.graph, TARGET)}


def test_all_programs_share_the_weights_and_a_round_shares_one_ring(programs):
    assert list(programs) == ["single", "batch", "prefill", "draft", "follow", "catch_up"]
    names = [part.name for weight in programs["single"].graph.weights for part in weight.parts]
    assert names.count("model.embed_tokens.weight") == 1 and {x.graph.weights for x in programs.values()} == {
        programs["single"].graph.weights
    }
    assert len({(x.shared_bytes, x.memory.ring_slots) for x in programs.values() if x.kernel == "batch"}) == 1
    for schedule in programs.values():
        verify_schedule(schedule, TARGET.shared_bytes)


def test_a_step_that_may_end_before_its_state_is_written_is_refused(programs):
    follow = programs["follow"]
    (sm, n), *_ = find_tasks(follow, "append")
    last = max(at for at, command in enumerate(follow.lists[sm]) if isinstance(command, Signal))
    late = splice(splice(follow, sm, last + 1, last + 1, follow.lists[sm][n]), sm, n, n + 1)
    with pytest.raises(ScheduleError, match=r"still has tasks|may still use it"):
        verify_schedule(late, TARGET.shared_bytes)


def test_tags_are_refused_on_words_that_rows_skip_as_they_rewind(programs):
    draft = programs["draft"]
    records = next(stage.records.buffer for stage in draft.graph.stages if isinstance(stage, Attend))
    places = list(draft.memory.placements)
    places[records] = replace(places[records], handoff="tagged")
    with pytest.raises(ScheduleError, match="old tag"):
        verify_schedule(replace(draft, memory=replace(draft.memory, placements=tuple(places))), TARGET.shared_bytes)


def test_a_wait_of_the_drafter_that_never_ends_is_named_and_the_model_goes_on(device, tmp_path):
    def repeat_a_task(schedule):
        """In the place of another, whose outputs then never come."""
        if schedule.name != "draft":
            return schedule
        (sm, n), (other, m), *_ = find_tasks(schedule, "o_proj")
        assert isinstance(schedule.lists[other][m], Run)
        return splice(schedule, sm, n, n + 1, schedule.lists[other][m])

    folder = write_toy(tmp_path / "toy", "llama")
    with device.load(
        build_with_drafter(device, folder, folder, 2, repeat_a_task, prefill_rows=0), speculate="always"
    ) as engine:
        if device.name == "gpu":
            engine.backend.patience_us = 200_000
        with pytest.raises(
            KernelError, match=r"task '(map|gate_proj\+up_proj)' \(iteration 0, (round 0 from )?position"
        ):
            list(engine.generate([1, 2, 3], 9))
        assert run_reference(folder, [1, 2, 3]).compare(engine.logits([1, 2, 3])).matches


@on("host", "gpu")
@pytest.mark.parametrize(
    ("heads", "cache_heads", "size"),
    [(8, 2, 128), (7, 1, 64), (3, 1, 40)],
    ids=["teams", "a warp for a row", "padding"],
)
def test_rows_that_share_their_cache_match_as_attention_starts_to_split(device, tmp_path, heads, cache_heads, size):
    """One block of rows or two, whole or not, and more blocks than a group has units."""
    shape = {"num_attention_heads": heads, "num_key_value_heads": cache_heads, "head_dim": size}
    folder = write_toy(tmp_path / "toy", "qwen3", num_hidden_layers=1, hidden_size=32, intermediate_size=32, **shape)
    unsplit = 128 if size == 128 else 256
    with device.load(build_with_drafter(device, folder, "ngram", 15, sms=4 * cache_heads)) as engine:
        assert any(
            getattr(stage, "shares_spans", False) for stage in read_program(engine.artifact, "batch").graph.stages
        )
        for lengths, drafts in (
            ([unsplit - 1], 15),
            ([unsplit + 70], 10),
            ([unsplit + 9, 3], 6),
            ([5] * 4 + [unsplit + 1], 2),
        ):
            prompts = [toy_tokens(length, 301, n) for n, length in enumerate(lengths)]
            rounds = [each for own in run_rounds(engine, prompts, drafts, runs=1, positions=3) for each in own]
            wholes = [run_reference(folder, tokens + look_up(tokens, drafts)) for tokens, _ in rounds]
            expected = (
                np.concatenate([getattr(x, name)[-1 - drafts :] for x in wholes]) for name in ("logits", "bf16_errors")
            )
            assert Reference(*expected).compare(np.concatenate([outcome.logits for _, outcome in rounds])).matches


@on("host", "gpu")
@pytest.mark.parametrize("case", ["sinks", "fp8 cache", "no bulk copies"])
def test_rounds_give_the_logits_of_plain_steps_with_other_attention_and_copies(device, tmp_path, case):
    """Plain steps are compared with transformers in each of these cases elsewhere."""
    toy = (
        test_gpt_oss.TestGptOss.toy.changed(layer_types=["full_attention"] * 2)
        if case == "sinks"
        else LivelyToy(toy_config("qwen3"))
    )
    model, _ = with_drafter(folder := toy.write(tmp_path / "toy"), "ngram", 9)
    graph = with_cache_dtype(model.graph, "fp8" if case == "fp8 cache" else "bf16")
    older = {"bulk_copies": False, "wgmma": False, "architecture": "sm_90"} if case == "no bulk copies" else {}
    compiled = device.compile(graph, device.target(sms=4, **ALL_ENTRY_POINTS, **older))
    with device.load(write_model_artifact(folder, model, compiled)) as engine:
        ((tokens, outcome),) = run_rounds(engine, [toy_tokens(270, 301)], 9, runs=1, positions=1)[0]
        plain = engine.logits(tokens + look_up(tokens, 9), prefill=len(tokens) - 1)
    assert np.median(np.linalg.norm(outcome.logits - plain, axis=1) / np.linalg.norm(plain, axis=1)) < 0.01
