"""What every family must do. A family's test class derives from `Family`, and names its toy."""

import shutil

import numpy as np
import pytest

import mpkc
from mpkc.emulator import Emulator
from mpkc.frontend import lower_model
from mpkc.oracle import run_reference
from mpkc.passes.hosts import most_hosts
from runtime_loader.checkpoint import open_checkpoint
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, EMULATOR, GPU, HOST, read_model, write_model_artifact
from tests.support.graph_interpreter import read_tensors, run_decoder
from tests.support.hosts import build_for_hosts, load_in_turn
from tests.support.lively import LivelyToy
from tests.support.matching import EXACT_ERROR
from tests.support.tour_of_entries import ALL_ENTRIES, LONG, ONE_ROW, assert_tour_matches
from tests.support.toys import toy_tokens
from tests.support.user import succeeds


def assert_graph_matches(toy, folder, length=40):
    """The op graph alone, with no pass and no rounding. It is quick, so it suits every variant of a config."""
    assert_folder_matches(toy.write(folder), length)


def assert_folder_matches(folder, length=40):
    model = read_model(folder)
    tokens = toy_tokens(length, model.vocab_size)
    logits = run_decoder(model.graph, read_tensors(folder), tokens)
    assert run_reference(folder, tokens).compare(logits).mean_error <= EXACT_ERROR


class Family:
    toy: LivelyToy
    real_widths: LivelyToy
    """A published model with one or two layers of each kind, and a vocabulary of some thousands."""
    has_own_kernels = False
    """If so, the host harness runs all entry points, which takes four times as long as that for one row."""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return cls.toy.write(tmp_path_factory.mktemp("family") / "toy")

    @pytest.fixture(scope="class")
    @classmethod
    def emulated(cls, folder):
        return EMULATOR.build_model(folder, **ALL_ENTRY_POINTS | EARLY_SPLIT)

    @pytest.fixture
    def copy(self, folder, tmp_path):
        """An artifact lies beside its checkpoint, so each build needs one of its own."""
        return shutil.copytree(folder, tmp_path / "toy")

    def test_the_graph_matches_where_epsilon_matters(self, tmp_path):
        assert_graph_matches(self.toy.with_faint_embeddings(), tmp_path)

    @pytest.mark.slow
    def test_every_entry_point_matches_in_the_emulator(self, folder, emulated):
        with EMULATOR.load(emulated) as engine:
            assert_tour_matches(engine, folder)

    @pytest.mark.slow
    def test_reuse_and_preemption_change_no_token(self, emulated):
        shared = toy_tokens(64, self.toy.vocabulary)
        prompts = [[*shared, *toy_tokens(62, self.toy.vocabulary, seed)] for seed in (1, 2)]

        def answers(engine, prompts):
            engine.backend.exact = True
            with engine.exclusive(0):
                running = [engine.generate(prompt, 4, ignore_eos=True) for prompt in prompts]
            return list(map(list, running))

        with EMULATOR.load(emulated, prefix_reuse=False, kv_cache_tokens=256) as engine:
            expected = answers(engine, prompts)
            assert engine.stats().preemptions_total > 0
        with EMULATOR.load(emulated, prefill_chunk=50) as engine:
            engine.reserve_for_serving()
            engine.backend.exact = True
            assert list(engine.generate(prompts[0], 2, ignore_eos=True)) == expected[0][:2]
            next_turn = engine.submit(prompts[0] + expected[0][:2], max_new_tokens=2, ignore_eos=True)
            assert [choice.token for choice in next_turn] == expected[0][2:] and next_turn.cached_tokens == 64
            assert list(engine.generate(prompts[1], 4, ignore_eos=True)) == expected[1]

    @pytest.mark.slow
    def test_two_quantized_ranks_match_and_verify(self, copy):
        model = lower_model(open_checkpoint(copy).config(), "fp8")
        target = EMULATOR.target(sms=2, gpus=2, **ALL_ENTRY_POINTS)
        with EMULATOR.load(out := write_model_artifact(copy, model, EMULATOR.compile(model.graph, target))) as engine:
            assert_tour_matches(engine, copy)
        assert ", matches" in succeeds("verify", out, "--device", "cpu", "--tokens", 8).out

    @pytest.mark.slow
    def test_two_hosts_give_the_logits_of_one(self, copy, emulated, monkeypatch):
        if most_hosts(read_model(copy).graph) == 1:
            pytest.skip("a build refuses to divide it")
        monkeypatch.setattr(Emulator, "exact", True)
        tokens = toy_tokens(12, self.toy.vocabulary)
        with EMULATOR.load(emulated) as one, load_in_turn(EMULATOR, build_for_hosts(EMULATOR, copy, 2, sms=1)) as two:
            np.testing.assert_allclose(two.logits(tokens), one.logits(tokens), atol=1e-4)

    @pytest.mark.host
    def test_the_device_source_matches(self, copy):
        options, tour = (ALL_ENTRY_POINTS | EARLY_SPLIT, ALL_ENTRIES) if self.has_own_kernels else ({}, ONE_ROW)
        with HOST.load(HOST.build_model(copy, sms=2, **options)) as engine:
            assert_tour_matches(engine, copy, tour)

    @pytest.mark.gpu
    def test_real_widths_match_on_the_gpu(self, tmp_path):
        folder = self.real_widths.write(tmp_path / "cut", "cuda")
        try:
            with GPU.load(mpkc.build(folder, tmp_path / "out", max_batch=16)) as engine:
                assert_tour_matches(engine, folder, LONG, "cuda")
        finally:
            shutil.rmtree(folder)  # pytest keeps the folders of its last sessions, and this one takes gigabytes.
