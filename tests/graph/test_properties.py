"""Seeded searches over graphs, shapes, head ratios, SM and GPU counts, and prompt lengths."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from mpkc.pipeline.compiler import compile_graph
from tests.support.devices import ALL_ENTRY_POINTS, EMULATOR, HOST, needs_host, read_model, write_model_artifact
from tests.support.matching import EXACT_ERROR, Text, assert_batch_matches, assert_matches, assert_prefill_matches
from tests.support.programs import Trial, build_graph, stop_rounding
from tests.support.random_programs import programs
from tests.support.toys import FAMILIES, toy_tokens, write_toy

pytestmark = pytest.mark.slow

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
UNSHRUNK = settings(SEEDED, phases=[Phase.generate])
"""Shrinking a model that fails would take minutes."""
ANY_GPUS = st.just(1) | st.integers(2, 8)


def targets(sms, gpus):
    return st.fixed_dictionaries(
        {
            "sms": sms,
            "gpus": gpus,
            "max_tagged_elements": st.sampled_from([1 << 22, 0, 20, 100]),
            "max_unsplit_cache_bytes": st.sampled_from([0, 20_000]),
        }
    )


@st.composite
def configs(draw, most_heads):
    key_values = draw(st.integers(1, 3))
    queries = key_values * draw(st.integers(1, most_heads // key_values))
    return {
        "family": draw(st.sampled_from(FAMILIES)),
        "vocab_size": draw(st.integers(40, 400)),
        "hidden_size": queries * draw(st.integers(32 // queries + 1, 300 // queries)),
        "intermediate_size": draw(st.integers(1, 300)),
        "num_hidden_layers": draw(st.integers(1, 4)),
        "num_attention_heads": queries,
        "num_key_value_heads": key_values,
        "head_dim": 2 * draw(st.integers(3, 128)),
        "tie_word_embeddings": draw(st.booleans()),
    }


@settings(SEEDED, max_examples=100)
@given(program=programs, target=targets(st.integers(1, 6), ANY_GPUS))
def test_any_graph_keeps_its_meaning(tmp_path_factory, program, target):
    trial = Trial(tmp_path_factory.mktemp("graph") / "weights", program, steps=1)
    with EMULATOR.load(build_graph(EMULATOR, trial.folder, trial.graph, **target)) as engine:
        stop_rounding(engine)
        for name, output in trial.run(engine).items():
            expected = trial.expected[name]
            np.testing.assert_allclose(output, expected, rtol=0, atol=EXACT_ERROR * max(1, abs(expected).max()))


@settings(UNSHRUNK, max_examples=8)
@given(
    config=configs(most_heads=18),
    target=targets(st.integers(1, 12), ANY_GPUS),
    length=st.integers(8, 100),
    data=st.data(),
)
def test_any_model_matches_in_the_emulator(tmp_path_factory, config, target, length, data):
    toy = write_toy(tmp_path_factory.mktemp("model") / "toy", **config)
    rows, chunk = data.draw(st.integers(2, 16)), data.draw(st.integers(length // 3, length))
    with EMULATOR.load(EMULATOR.build_model(toy, **target, max_batch=rows, prefill_rows=256)) as engine:
        text = Text(toy, toy_tokens(length, config["vocab_size"]))
        assert_matches(engine, toy, text.tokens)
        assert_prefill_matches(engine, text, [length - 6], chunk, steps=6)
        lengths = data.draw(st.lists(st.integers(0, length - 3), min_size=2, max_size=rows))
        assert_batch_matches(engine, [(text, cached) for cached in lengths])


@needs_host
@settings(UNSHRUNK, max_examples=1)
@given(config=configs(most_heads=4), target=targets(st.integers(2, 4), st.just(1)), length=st.integers(8, 20))
def test_any_model_matches_through_nvrtc_and_the_harness(tmp_path_factory, config, target, length):
    assume(config["intermediate_size"] > 1)  # The first example is the simplest of all.
    toy = write_toy(tmp_path_factory.mktemp("model") / "toy", **config)
    model = read_model(toy)
    compiled = compile_graph(model.graph, HOST.target(**target, **ALL_ENTRY_POINTS))
    with HOST.load(write_model_artifact(toy, model, compiled)) as engine:
        text = Text(toy, toy_tokens(length, config["vocab_size"]))
        assert_matches(engine, toy, text.tokens)
        assert_batch_matches(engine, [(text, 0), (text, length - 3)])
