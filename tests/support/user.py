"""Calls mpkc as a user does. Every toy here has one shape, so a session compiles its kernel once."""

import io
import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors.numpy import load_file, save_file

import mpkc
from mpkc.cli import main
from tests.support.toys import write_toy

ROOT = Path(__file__).parents[2]
POSITIONS = 64
SMALL = ("--target", "h100", "--sms", 3)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def cli(*arguments):
    """In this process, whose logging is put back afterwards."""
    logger = logging.getLogger("mpkc")
    before = logger.handlers, logger.propagate, logger.level
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    try:
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
    return Outcome(ending.value.code or 0, out.buffer.getvalue().decode(), err.getvalue())


def succeeds(*arguments):
    outcome = cli(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def assert_refused(outcome, status, *phrases):
    assert (outcome.status, outcome.out) == (status, ""), outcome.err
    assert "bug in mpkc" not in outcome.err
    for phrase in phrases:
        assert phrase in outcome.err[outcome.err.index("Error: ") :]


def start_python(*arguments, cwd=ROOT, env=None, package_root=ROOT):
    """Another process, which sees no GPU."""
    variables = {**os.environ, **(env or {}), "PYTHONPATH": str(package_root), "CUDA_VISIBLE_DEVICES": ""}
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    streams = {"stdout": pipe, "stderr": pipe, "encoding": "utf-8"}
    return subprocess.Popen(command, cwd=cwd, env=variables, preexec_fn=_heed_ctrl_c, **streams)


def _heed_ctrl_c():
    """A shell makes its background jobs ignore it, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish(process):
    out, err = process.communicate(timeout=300)
    return Outcome(process.returncode, out, err)


def toy(folder, **overrides):
    return write_toy(folder, "llama", **{"tokenizer": True, "max_position_embeddings": POSITIONS} | overrides)


def build(model, out, **options):
    return mpkc.build(model, out, **{"target": "h100", "sms": 3} | options)


def toy_artifact(folder, **options):
    """Builds `folder`/out from `folder`/model."""
    return build(toy(folder / "model"), folder / "out", **options)


def run(out, *flags, prompt="hello"):
    return cli("run", out, "--device", "cpu", "--prompt", prompt, *flags)


def answer(out, *flags, prompt="hello"):
    outcome = run(out, "--json", "--max-new-tokens", 6, *flags, prompt=prompt)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_json(path):
    return json.loads(path.read_bytes())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def edit_tensors(model, edit):
    tensors = load_file(model / "model.safetensors")
    edit(tensors)
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])
