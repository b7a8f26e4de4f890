"""The proof of a schedule refuses each kind of damage."""

from dataclasses import replace

import numpy as np
import pytest

from mpkc.frontend import layers, lower_model
from mpkc.ir import builder, tables
from mpkc.ir.ops import Window
from mpkc.ir.rows import Rows
from mpkc.ir.schedule import Run, Signal
from mpkc.ir.tasks import Wait
from mpkc.ir.verify_schedule import ScheduleError, _check_clusters, verify_schedule
from mpkc.kernels.attention.prefill import PrefillAttend
from mpkc.kernels.attention.tasks import Attend, Merge
from mpkc.kernels.experts.tasks import RoutedMatmul
from mpkc.kernels.program import read_schedule, read_tables
from mpkc.passes import lower
from mpkc.pipeline.compiler import compile_graph
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.manifest import CUBIN_FILE
from runtime_loader.errors import KernelError, MpkcError
from tests.support.damage import drop, drop_the_waits_of, find, find_tasks, splice
from tests.support.devices import COUNTERS_ONLY, EARLY_SPLIT, EMULATOR, read_model, write_model_artifact
from tests.support.other_toys import MIXTURES
from tests.support.toys import toy_config, write_toy

GRAPH = lower_model(toy_config("qwen3", num_hidden_layers=5)).graph
TARGET = EMULATOR.target(sms=4, **EARLY_SPLIT)


@pytest.fixture(scope="module")
def tagged():
    return lower(GRAPH, TARGET).schedule


@pytest.fixture(scope="module")
def counted():
    return lower(GRAPH, TARGET.model_copy(update=COUNTERS_ONLY)).schedule


@pytest.fixture(scope="module")
def batch():
    return lower(GRAPH, TARGET, Rows("batch", 5)).schedule


@pytest.fixture(scope="module")
def counted_batch():
    return lower(GRAPH, TARGET.model_copy(update=COUNTERS_ONLY), Rows("batch", 5)).schedule


@pytest.fixture(scope="module")
def prefill():
    return lower(GRAPH, TARGET, Rows("prefill", 512)).schedule


@pytest.fixture(params=["tagged", "counted", "batch"])
def decoding(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["counted_batch", "prefill"])
def many_rows(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["tagged", "counted", "batch", "prefill"])
def schedule(request):
    return request.getfixturevalue(request.param)


def assert_refused(schedule, problem, shared_bytes=TARGET.shared_bytes):
    with pytest.raises(ScheduleError, match=problem):
        verify_schedule(schedule, shared_bytes)


def with_memory(schedule, **changes):
    return replace(schedule, memory=replace(schedule.memory, **changes))


def with_placement(schedule, name, **changes):
    placed = zip(schedule.graph.buffers, schedule.memory.placements, strict=True)
    return with_memory(schedule, placements=tuple(replace(p, **changes) if b.name == name else p for b, p in placed))


def placement_of(schedule, name):
    return schedule.memory.placements[[buffer.name for buffer in schedule.graph.buffers].index(name)]


def without_waits_before(schedule, sm, n):
    start = n
    while isinstance(schedule.lists[sm][start - 1], Wait):
        start -= 1
    assert start < n
    return splice(schedule, sm, start, n)


def test_the_wait_that_ends_a_step_is_needed_wherever_another_sm_decides(decoding):
    tasks = find_tasks(decoding, "advance")
    assert len(tasks) == TARGET.sms
    deciding = {sm for sm, _ in find_tasks(decoding, "final_sampling")}
    for sm, n in tasks:
        if deciding != {sm}:
            assert_refused(without_waits_before(decoding, sm, n), "with nothing to order it after the write")


@pytest.mark.parametrize("name", ["attention", "merge", "o_proj", "gate_proj+up_proj", "down_proj", "lm_head"])
def test_a_dropped_wait(counted, name):
    assert_refused(without_waits_before(counted, *find_tasks(counted, name)[-1]), "with nothing to order it")


def test_a_dropped_wait_for_the_iteration_before(counted):
    sm, n = next((sm, n) for sm, n in find(counted, Wait) if counted.lists[sm][n].instance == "previous")
    assert_refused(drop(counted, sm, n), "with nothing to order it")


def test_a_wait_for_its_own_iteration_instead_of_the_one_before(counted):
    sm, n = next((sm, n) for sm, n in find(counted, Wait) if counted.lists[sm][n].instance == "previous")
    assert_refused(splice(counted, sm, n, n + 1, replace(counted.lists[sm][n], instance="current")), "deadlock")


def test_every_dropped_or_doubled_signal(schedule):
    for sm, n in find(schedule, Signal):
        assert_refused(drop(schedule, sm, n), "signals and gets")
        assert_refused(splice(schedule, sm, n, n, schedule.lists[sm][n]), "signals and gets")


def test_a_signal_before_its_task(decoding):
    sm, n = find_tasks(decoding, "partial_sampling")[-1]
    task, signal = decoding.lists[sm][n : n + 2]
    assert_refused(splice(decoding, sm, n, n + 2, signal, task), "with nothing to order it")


def test_two_swapped_tasks(schedule):
    firsts, seconds = (dict(find_tasks(schedule, name)) for name in ("gate_proj+up_proj", "down_proj"))
    sm = min(firsts.keys() & seconds.keys())
    first, second = firsts[sm], seconds[sm]
    commands = schedule.lists[sm]
    swapped = splice(schedule, sm, first, second + 1, commands[second], *commands[first + 1 : second], commands[first])
    assert_refused(swapped, "deadlock|with nothing to order it")


def test_every_dropped_or_doubled_task(schedule):
    for sm, n in find(schedule, Run):
        assert_refused(drop(schedule, sm, n), "deadlock|with nothing to order it|choosing the token|is missing")
        doubled = splice(schedule, sm, n, n, schedule.lists[sm][n])
        assert_refused(doubled, "already written|before the read|choosing the token|is repeated")


def test_sms_that_have_left_their_cluster(prefill):
    first, second, third, fourth = prefill.lists
    with pytest.raises(ScheduleError, match="SM 1 does not share its operands"):
        _check_clusters(replace(prefill, lists=(first, third, second, fourth)))
    with pytest.raises(ScheduleError, match="SM 0 is in a cluster, and does not follow the order"):
        _check_clusters(replace(prefill, lists=(first[::-1], second, third, fourth)))


def test_a_task_past_the_end_of_its_stage(tagged):
    sm, n = find_tasks(tagged, "o_proj")[0]
    assert_refused(splice(tagged, sm, n, n + 1, replace(tagged.lists[sm][n], count=1000)), "cannot do")


def test_an_output_that_is_partly_unwritten():
    schedule = lower(builder.function(y=-builder.array_input("x", 1000)), TARGET).schedule
    assert_refused(drop(schedule, *find(schedule, Run)[-1]), "part of the output 'y' is never written")


def test_overlapping_buffers(tagged):
    inside_another = placement_of(tagged, "attention").offset + 32
    assert_refused(with_placement(tagged, "o_proj", offset=inside_another), "overlap")
    assert_refused(with_placement(tagged, "o_proj", copy_stride=0), "overlap")


@pytest.mark.parametrize("words_from_end", [32, -32, 1 << 30])
def test_a_buffer_outside_the_arena(tagged, words_from_end):
    offset = tagged.memory.arena_words - words_from_end
    assert_refused(with_placement(tagged, "lm_head", offset=offset), "outside the arena")


def test_a_tagged_buffer_that_loses_its_tags(tagged):
    assert_refused(with_placement(tagged, "o_proj", handoff="counted"), "with nothing to order it")


def test_tags_cannot_end_a_step(tagged):
    unordered = with_placement(tagged, "decisions", handoff="tagged")
    for sm, n in find_tasks(tagged, "advance"):
        if isinstance(tagged.lists[sm][n - 1], Wait):
            unordered = without_waits_before(unordered, sm, n)
    assert_refused(unordered, "while the step or iteration before may still use it|may read its state")


@pytest.mark.parametrize("name", ["q_proj+k_proj+v_proj", "attention", "o_proj", "gate_proj+up_proj", "down_proj"])
def test_a_dropped_wait_among_many_rows(many_rows, name):
    assert_refused(without_waits_before(many_rows, *find_tasks(many_rows, name)[0]), "with nothing to order it")


def test_a_prefill_that_attends_before_the_keys_are_appended(prefill):
    assert_refused(drop_the_waits_of("attention")(prefill), "'attention' on SM . reads")


def test_a_producer_warp_that_reads_the_cache_without_waiting_for_the_last_step(decoding, monkeypatch):
    monkeypatch.setattr(Attend, "waits_for_last_step", False)
    assert_refused(decoding, "the producer warp of 'attention' on SM . may read its state before it is written")


def test_a_producer_warp_that_reads_the_cache_without_waiting_for_the_appends(prefill, monkeypatch):
    monkeypatch.setattr(PrefillAttend, "streamed_buffers", ())
    assert_refused(prefill, "the producer warp of 'attention' on SM . may read its state before it is written")


def test_a_cache_that_nothing_appends_to(decoding, monkeypatch):
    declared = Attend.state_accesses
    monkeypatch.setattr(Attend, "state_accesses", lambda *task: [x for x in declared(*task) if x.kind != "write"])
    assert_refused(decoding, "state that a step does not write")


def test_a_producer_warp_that_polls_tags_without_waiting_for_the_last_step(monkeypatch):
    schedule = lower(lower_model(MIXTURES["mixtral"]).graph, TARGET).schedule
    for stage in (RoutedMatmul, Attend):
        monkeypatch.setattr(stage, "waits_for_last_step", False)
    assert_refused(schedule, "the producer warp of 'gate_proj.up_proj' on SM . may take a tag .* steps old")


def test_a_wait_of_an_earlier_task_does_not_order_the_producer_warp():
    """With one SM, the list alone orders every task after the others. The producer warp runs ahead of it."""
    schedule = lower(GRAPH, EMULATOR.target(sms=1), Rows("prefill", 256)).schedule
    ((sm, n),) = find_tasks(schedule, "attention")
    assert find(schedule, Wait) == [(sm, n - 1)]
    assert_refused(without_waits_before(schedule, sm, n), "'attention' on SM 0 reads")


def test_a_reader_of_a_cut_matmul_needs_both_its_stages():
    graph = lower_model(toy_config("qwen3", hidden_size=1160, intermediate_size=1160)).graph
    schedule = lower(graph, EMULATOR.target(sms=9), Rows("prefill", 256, 20)).schedule
    finishing = find_tasks(schedule, "finish")
    assert len(finishing) >= 3 * 9
    for sm, n in [*finishing[::4], *find_tasks(schedule, "down_proj")[::4], *find_tasks(schedule, "attention")[::4]]:
        assert_refused(without_waits_before(schedule, sm, n), "with nothing to order it")


def test_splits_that_fall_as_a_window_moves_leave_old_tags(monkeypatch):
    """The pieces that a window touches go up and down as it moves, so the splits must not follow those."""

    def by_pieces(stage, position, iteration):
        size = stage.cache.piece_tokens
        return stage.variant(position - stage.window.first_visible(position, iteration) // size * size)

    schedule = lower(GRAPH, EMULATOR.target(sms=16, **EARLY_SPLIT)).schedule
    window = Window(100, exceptions=(0, 1, 2, 3))
    stages = tuple(replace(x, window=window) if isinstance(x, Attend | Merge) else x for x in schedule.graph.stages)
    schedule = replace(schedule, graph=replace(schedule.graph, stages=stages))
    verify_schedule(schedule, TARGET.shared_bytes)
    for stage in (Attend, Merge):
        monkeypatch.setattr(stage, "variant_at", by_pieces)
    assert_refused(schedule, r"words of b\d+.current keep an old tag from position 163 on")


def test_a_merge_that_expects_more_splits_than_were_written(monkeypatch):
    """Unsplit and fully split they agree, so only the positions in between show it."""
    schedule = lower(GRAPH, EMULATOR.target(sms=16, **EARLY_SPLIT)).schedule
    monkeypatch.setattr(Merge, "variant", lambda *at: {2: 3}.get(Attend.variant(*at), Attend.variant(*at)))
    assert_refused(schedule, r"at position 65, words of b\d+.current are read and never written")


def test_buffers_of_many_rows_that_overlap(many_rows):
    words = next(buffer for buffer in many_rows.graph.buffers if buffer.name == "attention").words
    last_row = placement_of(many_rows, "attention").offset + words - 32
    assert_refused(with_placement(many_rows, "o_proj", offset=last_row), "overlap")
    assert_refused(with_placement(many_rows, "carried", copy_stride=0), "overlap")


@pytest.mark.parametrize("copies", [0, 3])
def test_a_number_of_copies_that_the_kernel_cannot_address(many_rows, copies):
    assert_refused(with_placement(many_rows, "o_proj", copies=copies), "cannot take turns")


def test_iterations_that_share_memory_which_is_still_in_use():
    """Nothing orders one iteration's first product after the second product of the iteration before."""
    x = builder.array_input("x", 64)
    result = builder.repeat(4, x, lambda h: h + layers.linear(layers.linear(x, "first.{}.a", 64), "second.{}.b", 64))
    schedule = lower(builder.function(y=result), TARGET.model_copy(update=COUNTERS_ONLY)).schedule
    assert placement_of(schedule, "a").copies == 4
    assert_refused(with_placement(schedule, "a", copies=1), "iteration before may still use it|nothing to order it")


def test_iterations_cannot_share_a_tagged_buffer(tagged):
    assert_refused(with_placement(tagged, "o_proj", copies=1), "iteration before may still use it")


def test_too_much_or_too_little_shared_memory(tagged):
    verify_schedule(tagged, tagged.shared_bytes)
    assert_refused(tagged, "bytes of shared memory", tagged.shared_bytes - 1)
    assert_refused(with_memory(tagged, ring_slots=tagged.memory.ring_slots + 1), "bytes of shared memory")
    assert_refused(with_memory(tagged, scratch_bytes=tagged.memory.scratch_bytes - 128), "more scratch")
    assert_refused(with_memory(tagged, ring_slots=1), "ring of 1 slots")


def test_tables_decode_to_the_schedule(schedule):
    assert tables.decode(tables.encode(schedule), replace(schedule, lists=())) == schedule


@pytest.mark.parametrize(("word", "value"), [(0, 99), (1, 99), (2, 9999), (2, -1), (3, 99)])
def test_tables_with_a_wrong_word_are_refused(counted, word, value):
    words = tables.encode(counted)
    words[(*find(counted, Wait)[0], word)] = value
    with pytest.raises(MpkcError, match="do not fit"):
        tables.decode(words, replace(counted, lists=()))


def test_a_wait_deleted_from_the_cubin(tmp_path):
    toy, target = write_toy(tmp_path / "toy", "llama"), EMULATOR.target(**COUNTERS_ONLY)
    model = read_model(toy)
    compiled = compile_graph(model.graph, target)
    artifact = open_artifact(write_model_artifact(toy, model, compiled))
    schedule, words = read_schedule(artifact), read_tables(artifact)
    verify_schedule(schedule, target.shared_bytes)

    # Shortening the longest list would change the size of the table, which is refused before any proof.
    longest = max(range(target.sms), key=lambda sm: len(schedule.lists[sm]))
    sm, n = next((sm, n) for sm, n in find_tasks(schedule, "down_proj") if sm != longest)
    assert isinstance(schedule.lists[sm][n - 1], Wait)
    damaged = words.copy()
    damaged[sm] = np.vstack([np.delete(words[sm], n - 1, axis=0), [tables.Opcode.SKIP, 0, 0, 0]])
    cubin = compiled.files[CUBIN_FILE].replace(words.tobytes(), damaged.tobytes())
    out = write_model_artifact(toy, model, replace(compiled, files=compiled.files | {CUBIN_FILE: cubin}))

    assert_refused(read_schedule(open_artifact(out)), f"'down_proj' on SM {sm} reads")
    with EMULATOR.load(out) as engine, pytest.raises(KernelError, match=r"'down_proj' read .* lacks a wait"):
        engine.logits([1, 2, 3])
