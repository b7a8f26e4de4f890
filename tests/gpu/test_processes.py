"""What a fresh process does on a GPU, seen from outside."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import mpkc
from tests.support.devices import ALL_ENTRY_POINTS, EARLY_SPLIT, GPU, first_split_position
from tests.support.tour import take_tour
from tests.support.toys import write_toy
from tests.support.user import ROOT

pytestmark = pytest.mark.gpu

SANITIZER = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")

TOUR = """
import sys, runtime_loader
from tests.support.tour import take_tour
with runtime_loader.load(sys.argv[1]) as engine:
    engine.backend.patience_us = 100_000_000
    print("tokens:", take_tour(engine, int(sys.argv[2])))
"""

RUN_AND_LIST_IMPORTS = """
import json, pathlib, sys
from mpkc.cli import main
try:
    main()
finally:
    print(json.dumps({"modules": list(sys.modules), "maps": pathlib.Path("/proc/self/maps").read_text()}))
"""


@pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")
def test_memcheck_is_clean(tmp_path):
    out = GPU.build_model(write_toy(tmp_path / "toy", "qwen3", head_dim=80), **ALL_ENTRY_POINTS, **EARLY_SPLIT)
    count = 300
    assert first_split_position(out, "batch") < count
    memcheck = [SANITIZER, "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
    command = [*memcheck, sys.executable, "-c", TOUR, out, str(count)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout
    with GPU.load(out) as engine:
        assert f"tokens: {take_tour(engine, count)}" in result.stdout


def test_running_needs_no_compiler_and_no_torch(tmp_path):
    toy = write_toy(tmp_path / "toy", "llama", tokenizer=True)
    moved = mpkc.build(toy, tmp_path / "out").rename(tmp_path / "moved")
    cupy_cache = tmp_path / "cupy"
    cupy_cache.mkdir()
    arguments = ["run", moved, "--device", "cuda", "--prompt", "hello", "--max-new-tokens", "8", "--json"]
    result = subprocess.run(
        [sys.executable, "-c", RUN_AND_LIST_IMPORTS, *arguments],
        cwd=ROOT,
        env=os.environ | {"CUPY_CACHE_DIR": str(cupy_cache)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    answer, process = map(json.loads, result.stdout.splitlines())
    with GPU.load(moved) as engine:
        assert answer["token_ids"] == list(engine.generate(answer["prompt_token_ids"], 8))
    assert not {"torch", "transformers", "mpkc.passes", "mpkc.codegen"} & set(process["modules"])
    assert not [line for line in process["maps"].splitlines() if "libnvrtc" in line]
    assert not list(cupy_cache.iterdir())


def test_a_forked_child_is_refused_at_once_and_leaves_the_gpu_to_its_parent(tmp_path):
    program = """
import os, signal, sys, runtime_loader
with runtime_loader.load(sys.argv[1]) as engine:
    before = list(engine.generate([1], 5))
    if os.fork() == 0:
        signal.alarm(20)
        try:
            list(engine.generate([1], 5))
        except runtime_loader.UsageError as error:
            sys.exit(print(error))
    print(os.wait()[1], list(engine.generate([1], 5)) == before)
"""
    command = [sys.executable, "-c", program, GPU.build_model(write_toy(tmp_path / "toy", "qwen3"))]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert "was forked after it started" in result.stdout and result.stdout.endswith("0 True\n"), result.stderr
