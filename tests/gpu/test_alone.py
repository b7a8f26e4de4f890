"""Tests that measure the GPU's memory or time, and so must not share it with others: run them without xdist."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import mpkc
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.errors import KernelError
from tests.support.damage import build_damaged, drop_a_signal
from tests.support.devices import GPU, first_split_position
from tests.support.launches import (
    Row,
    borrowed_pages,
    logits_of,
    prefill,
)
from tests.support.toys import toy_tokens, write_toy
from tests.support.user import ROOT

pytestmark = pytest.mark.gpu

VOCABULARY = 2048
PROMPT = toy_tokens(8, VOCABULARY)


@pytest.fixture(scope="module", autouse=True)
def alone(request):
    if getattr(request.config, "workerinput", {}).get("workercount", 1) > 1:
        pytest.skip("needs the GPU to itself: run it without -n")


def build_wide(folder):
    """A toy that gives every SM a part of every product."""
    sizes = {"hidden_size": 1152, "intermediate_size": 1280, "num_attention_heads": 16, "num_key_value_heads": 4}
    toy = write_toy(folder / "toy", "qwen3", vocab_size=VOCABULARY, head_dim=64, max_position_embeddings=8192, **sizes)
    return mpkc.build(toy, folder / "out")


def build_large(folder):
    """With random weights it has no end token, and generates for minutes."""
    return mpkc.build("qwen3-8b", folder / "out", config_only=True)


def build_stuck(folder):
    return build_damaged(GPU, write_toy(folder / "toy", "qwen3"), drop_a_signal)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """All at once, as NVRTC uses one core."""
    builds = {"wide": build_wide, "large": build_large, "stuck": build_stuck}
    with ThreadPoolExecutor() as threads:
        return {name: threads.submit(build, tmp_path_factory.mktemp(name)) for name, build in builds.items()}


@pytest.fixture
def wide(built):
    return built["wide"].result()


@pytest.fixture
def large(built):
    return built["large"].result()


def free_bytes():
    import cupy

    return cupy.cuda.runtime.memGetInfo()[0]


@contextmanager
def running(out, *options):
    arguments = ["run", out, "--device", "cuda", "--weights", "random", "--prompt", "hello", *options]
    with subprocess.Popen(
        [sys.executable, "-m", "mpkc", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_first_token(process):
    assert process.stdout.read(1) == "<", process.stderr.read()


def logit_bits(engine, tokens):
    return engine.logits(tokens).view(np.uint32)


def test_200_000_tokens_give_no_differing_bit(wide):
    length = first_split_position(wide) + 600
    # Equal tokens hide small differences, so the logits are compared too.
    tokens = toy_tokens(length, VOCABULARY)
    with GPU.load(wide) as engine:
        chosen, bits = list(engine.generate(PROMPT, length)), logit_bits(engine, tokens)
        assert len(chosen) == length
        for run in range(200_000 // length + 1):
            assert list(engine.generate(PROMPT, length)) == chosen, f"run {run}"
            if run % 4 == 0:
                assert np.array_equal(logit_bits(engine, tokens), bits), f"run {run}"


def test_prefills_and_batches_give_no_differing_bit(wide):
    tokens = toy_tokens(2100, VOCABULARY)
    with GPU.load(wide) as engine, borrowed_pages(engine, 8 * 40 * 64) as pages:
        rows = [Row(token_ids=tokens[n:], cached=2090 >> n, pages=pages[40 * n :][:40]) for n in range(8)]

        def run():
            for row in rows:
                prefill(engine, row)
            return logits_of(engine, rows, 100).view(np.uint32)

        bits = run()
        for number in range(40):
            assert np.array_equal(run(), bits), f"run {number}"


def test_closing_returns_all_memory(wide):
    def load_and_generate():
        with GPU.load(wide) as engine:
            first = list(engine.generate(PROMPT, 50))
            assert list(engine.generate(PROMPT[::-1], 5000)) != first
            assert list(engine.generate(PROMPT, 50)) == first
            return first, free_bytes()

    # The driver keeps what it sets up for a process's first launch.
    first, _ = load_and_generate()
    before = free_bytes()
    again, while_loaded = load_and_generate()
    assert again == first
    assert while_loaded < before == free_bytes()


def test_loading_needs_the_manifests_buffers_the_cache_and_at_most_a_gigabyte(large):
    kernel = open_artifact(large).manifest.kernel
    buffers = sum(size for part in (kernel, *kernel.entry_points) for size in part.buffers.values())
    stated = buffers + kernel.cache_bytes(4096)
    before = least = free_bytes()
    with running(large, "--kv-cache-tokens", "4096", "--max-new-tokens", "50") as process:
        while process.poll() is None:
            least = min(least, free_bytes())
            time.sleep(0.002)
        assert process.returncode == 0, process.stderr.read()
    assert stated <= before - least <= stated + 10**9


def test_ctrl_c_ends_a_run_and_leaves_the_gpu_usable(large, wide):
    with GPU.load(wide) as engine:
        chosen = list(engine.generate(PROMPT, 20))
        with running(large) as process:
            wait_for_first_token(process)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=5)
        assert process.returncode == 130
        assert "Interrupted" in errors and "Traceback" not in errors
        assert list(engine.generate(PROMPT, 20)) == chosen


def test_another_busy_process_causes_no_time_out_and_no_differing_bit(large, wide):
    tokens = toy_tokens(first_split_position(wide) + 600, VOCABULARY)
    with GPU.load(wide) as engine:
        bits = logit_bits(engine, tokens)
        with running(large) as process:
            wait_for_first_token(process)
            for _ in range(15):
                assert np.array_equal(logit_bits(engine, tokens), bits)
            assert process.poll() is None, process.stderr.read()


def test_the_default_patience_ends_within_seconds(built):
    with GPU.load(built["stuck"].result()) as engine:
        start = time.monotonic()
        with pytest.raises(KernelError, match="gave up waiting for the event"):
            list(engine.generate([1, 2, 3], 400))
        assert time.monotonic() - start < 6
