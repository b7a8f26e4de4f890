"""Installs into new environments, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from mpkc.pipeline.cache import default_cache_dir
from tests.support.servers import HOST, python_process
from tests.support.user import ROOT, SMALL, Outcome, answer, assert_refused, toy_artifact

LOADER_LIST = ROOT / "requirements-loader.txt"
EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
SOURCES = ("mpkc", "runtime_loader", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore")


def check(*command, cwd=None):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Environment:
    def __init__(self, folder):
        self.folder = folder
        check(sys.executable, "-m", "venv", "--without-pip", folder)

    def install(self, *arguments):
        pip = sys.executable, "-m", "pip", "--python", self.folder / "bin/python"
        check(*pip, "install", "--no-compile", *arguments, cwd=self.folder)

    def mpkc(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MPKC"))}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "MPKC_CACHE_DIR": str(self.folder / "cache")}
        command = [self.folder / "bin/mpkc", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        return Outcome(done.returncode, done.stdout, done.stderr)

    def answer(self, out):
        outcome = self.mpkc("run", out, "--prompt", "hello", "--max-new-tokens", 6, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "--message=Test"]):
        check(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    """Built by way of the source distribution, so that both must be complete."""
    check(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    return next(repository.glob("dist/*.whl"))


def test_the_loaders_list_is_the_dependencies_with_the_servers_and_without_the_compilers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependencies = project["dependencies"] + project["optional-dependencies"]["serve"]
    listed = [line for line in LOADER_LIST.read_text().splitlines() if not line.startswith("#")]
    of_the_compiler = "nvidia-cuda-", "cuda-pathfinder", "safetensors"
    assert listed == [line for line in dependencies if not line.startswith(of_the_compiler)]


@pytest.mark.install
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_full_install_builds_and_runs(tmp_path, repository, wheel, way):
    environment = Environment(tmp_path / "venv")
    environment.install(wheel if way == "wheel" else f"git+{repository.as_uri()}")
    expected = answer(toy_artifact(tmp_path))
    # Only the wheel compiles. A hit in the session's cache needs every source file to be installed, too.
    cache = () if way == "wheel" else ("--cache-dir", default_cache_dir())
    built = environment.mpkc("build", tmp_path / "model", "-o", tmp_path / "installed", *SMALL, *cache)
    assert built.status == 0, built.err
    assert environment.answer(tmp_path / "installed") == expected
    assert environment.mpkc("build", "qwen3-8b", "--config-only", "--print-key").status == 0


@pytest.mark.install
def test_a_loader_only_install_runs_serves_and_says_what_it_lacks(tmp_path, wheel):
    wheels, environment = tmp_path / "wheels", Environment(tmp_path / "venv")
    check(sys.executable, "-m", "pip", "download", "--dest", wheels, "--requirement", LOADER_LIST)
    shutil.copy(wheel, wheels)
    environment.install("--no-index", "--find-links", wheels, "--requirement", LOADER_LIST)
    environment.install("--no-index", "--find-links", wheels, "--no-deps", "mpkc")
    assert not [path for path in wheels.iterdir() if re.search("nvrtc|torch", path.name)]

    out = toy_artifact(tmp_path, bundle_weights=True)
    assert environment.answer(out) == answer(out)
    serve = "serve", out, "--device", "cpu", "--host", HOST, "--port", 0
    with python_process(
        tmp_path / "log", "-c", EXEC, environment.folder / "bin/python", "-I", "-m", "mpkc", *serve
    ) as process:
        reply = process.warm_endpoint().chat([{"role": "user", "content": "hello"}], max_tokens=6, temperature=0)
    assert reply.choices[0].message.content == answer(out)["text"]
    assert "not compared (that needs mpkc's extra [verify])" in environment.mpkc("verify", out).out
    refusal = environment.mpkc("build", tmp_path / "model", "-o", tmp_path / "new")
    assert_refused(refusal, 1, "needs NVRTC", "pip install nvidia-cuda-nvrtc-cu12")
    assert re.search(r"Build +no .*NVRTC(.|\n)*CPU +yes.*\nCompare logits +no", environment.mpkc("doctor").out)
