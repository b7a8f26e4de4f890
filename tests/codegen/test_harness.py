"""The device source under other interleavings, under AddressSanitizer, and with planted errors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mpkc.oracle import run_reference
from tests.support import functions
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, HOST, first_split_position, needs_host
from tests.support.host_gpu import COMPILER, load_function_on_host, load_on_host
from tests.support.launches import (
    logits_of,
)
from tests.support.matching import Text, assert_same_bits, prefilled, reference_after
from tests.support.tour import take_tour
from tests.support.toys import toy_tokens, write_toy
from tests.support.user import ROOT

pytestmark = needs_host

TOKENS = toy_tokens(35, 301)

UNDER_SANITIZER = """
import os, sys
import numpy as np
from tests.support.host_gpu import SANITIZE, load_function_on_host, load_on_host
from tests.support.tour import take_tour
del os.environ["LD_PRELOAD"]  # It would slow the compiler down.
with {load}(sys.argv[1], flags=SANITIZE, **{options!r}) as engine:
    {action}
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    sizes = {"hidden_size": 52, "intermediate_size": 44, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_toy(tmp_path_factory.mktemp("harness") / "toy", "qwen3", head_dim=72, **sizes)


@pytest.fixture(scope="module")
def out(toy):
    out = HOST.build_model(toy, sms=2, **EARLY_SPLIT)
    assert first_split_position(out) < len(TOKENS)
    return out


@pytest.fixture(scope="module")
def wide(toy):
    return HOST.build_model(shutil.copytree(toy, toy.with_name("wide")), sms=2, **ALL_ENTRY_POINTS, **EARLY_SPLIT)


@pytest.fixture(scope="module")
def reference(toy):
    return run_reference(toy, TOKENS)


def logits_on_host(out, **options):
    with load_on_host(out, **options) as engine:
        return engine.logits(TOKENS)


def run_sanitized(out, action, load="load_on_host", **options):
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(Path(library).is_absolute() for library in libraries):
        pytest.skip("the C++ compiler has no AddressSanitizer")
    # Python leaks by design, and fibers switch stacks behind the sanitizer's back.
    settings = "detect_leaks=0:detect_stack_use_after_return=0"
    return subprocess.run(
        [sys.executable, "-c", UNDER_SANITIZER.format(load=load, options=options, action=action), out],
        cwd=ROOT,
        env=os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": settings},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_every_interleaving_gives_the_same_bits(out, reference):
    first, *others = (logits_on_host(out, seed=seed) for seed in (0, 1000, 2000))
    assert reference.compare(first).matches
    for other in others:
        assert_same_bits(other, first)


def test_every_interleaving_of_a_prefill_and_a_batch_gives_the_same_bits(wide, toy):
    def logits(seed):
        with load_on_host(wide, seed=seed) as engine, prefilled(engine, [(text, 33), (text, 0)], steps=2) as rows:
            return logits_of(engine, rows, 2)

    text = Text(toy, TOKENS)
    first = logits(0)
    assert reference_after([(text, 33), (text, 0)], 2).compare(np.concatenate(first.swapaxes(0, 1))).matches
    assert_same_bits(logits(1000), first)


def test_address_sanitizer_finds_nothing_in_any_entry_point(wide):
    result = run_sanitized(wide, f"print(take_tour(engine, {len(TOKENS)}))")
    assert result.returncode == 0, result.stderr[:4000]
    with load_on_host(wide) as engine:
        assert result.stdout == f"{take_tour(engine, len(TOKENS))}\n"


@pytest.mark.parametrize(
    ("with_past", "shapes"),
    [(True, [(2, 48), (2, 2, 67, 16), (2, 2, 67, 16)]), (False, [(5, 48)])],
    ids=["a batch with its caches", "a sequence"],
)
def test_a_function_stays_within_the_callers_arrays(tmp_path, quick_builds, with_past, shapes):
    """They have fewer rows than the kernel, and a cache that ends within a chunk."""
    out = functions.attention_block(with_past, rows=3, sms=2).graph.save(tmp_path / "out")
    result = run_sanitized(out, f"print(np.isfinite(engine(*map(np.ones, {shapes}))).all())", "load_function_on_host")
    assert result.stdout == "True\n", result.stderr[:4000]


def test_a_function_that_does_not_clear_its_tags_does_not_match(tmp_path, quick_builds):
    case = functions.mlp(sms=2)
    out, edit = case.graph.save(tmp_path / "out"), ("halves.cuh", "at < kWords", "at < 0")
    with load_function_on_host(out, edit=edit) as function:
        inputs = [functions.noise(72, std=n + 1) for n in range(8)]
        errors = [functions.error(function(x), case.expected(torch.float64, x=x)) for x in inputs]
    assert max(errors[:2]) < 0.01 < max(errors[2:]), "each half is clean for its first launch only"


def test_address_sanitizer_finds_a_planted_overrun(out):
    """It copies one command too many, which changes no result."""
    result = run_sanitized(out, "engine.logits([1])", edit=("commands.cuh", "; n < P::", "; n <= P::"))
    assert "AddressSanitizer: global-buffer-overflow" in result.stderr


@pytest.mark.parametrize(
    "edit",
    [
        ("attention/softmax.cuh", "element < tokens", "element <= tokens"),
        ("attention/merge.cuh", "record + 4 * quad", "record + 4 * (quad ^ 1)"),
    ],
    ids=lambda edit: edit[0],
)
def test_a_planted_indexing_error_does_not_match(out, reference, edit):
    assert not reference.compare(logits_on_host(out, edit=edit)).matches


def test_a_producer_warp_that_runs_a_step_ahead_waits_for_the_cache(tmp_path):
    """A whole step of this toy fits the ring, so nothing else holds that warp back."""
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    toy = write_toy(tmp_path / "toy", "qwen3", head_dim=16, num_hidden_layers=1, vocab_size=40, **sizes)
    out, tokens = HOST.build_model(toy, sms=2), toy_tokens(12, 40)
    reference = run_reference(toy, tokens)
    for edit in (None, ("attention/attend.cuh", "ring.wait_for_earlier_steps(c);", "")):
        with load_on_host(out, edit=edit) as engine:
            assert reference.compare(engine.logits(tokens)).matches == (edit is None)
