"""Installs into new environments, outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from mpkc.pipeline.cache import default_cache_dir
from tests.support.servers import HOST, python_process
from tests.support.user import ROOT, SMALL, Outcome, answer, assert_refused, contents, succeeds, toy_artifact

LOADER_LIST = ROOT / "requirements-loader.txt"
EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
SOURCES = ("mpkc", "runtime_loader", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore")


def check(*command, cwd=None):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def dockerfile():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    return [line.split(" ", 1) for line in lines if line and not line.startswith("#")]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"CUDA_VISIBLE_DEVICES": "", "MPKC_CACHE_DIR": str(folder / "cache")}
        check(sys.executable, "-m", "venv", "--without-pip", folder)

    def install(self, *arguments):
        pip = sys.executable, "-m", "pip", "--python", self.folder / "bin/python"
        check(*pip, "install", "--no-compile", *arguments, cwd=self.folder)

    def follow_dockerfile(self, **build_arguments):
        """Takes the steps that need no daemon, with this environment as the base image and its folder as the root."""
        pip = f'pip() {{ {shlex.quote(sys.executable)} -m pip --python bin/python "$@" --no-compile; }}'
        for instruction, text in dockerfile():
            text = re.sub(r"(?<![\w/])/(?=opt|data)", f"{self.folder}/", text)
            match instruction, text.split():
                case "COPY", [*sources, destination]:
                    for source in (ROOT / name for name in sources):
                        if source.is_dir():
                            shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
                        else:
                            Path(destination).mkdir(parents=True, exist_ok=True)
                            shutil.copy(source, destination)
                case "RUN", _:
                    assignments = [f"{name}={value}" for name, value in build_arguments.items()]
                    check("env", *assignments, "sh", "-c", f"{pip}; {text}", cwd=self.folder)
                case "ENV", assignments:
                    self.variables |= dict(assignment.split("=") for assignment in assignments)
                case _:
                    assert instruction in ("FROM", "ARG", "VOLUME", "WORKDIR", "USER", "EXPOSE", "ENTRYPOINT", "CMD")

    def mpkc(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MPKC"))}
        variables |= self.variables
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


def test_the_dockerfile_is_sent_what_it_copies_and_names_what_the_project_has():
    project, steps = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], dict(dockerfile())
    copied = {name for instruction, text in dockerfile() if instruction == "COPY" for name in text.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert set(steps["ARG"].removeprefix("EXTRAS=").split(",")) <= project["optional-dependencies"].keys()
    assert json.loads(steps["ENTRYPOINT"]) == list(project["scripts"])
    assert "Commands:" in succeeds(*json.loads(steps["CMD"])).out


@pytest.mark.install
@pytest.mark.parametrize("way", ["dockerfile", "git"])
def test_a_full_install_builds_and_runs(tmp_path, repository, wheel, way):
    environment = Environment(tmp_path / "venv")
    if way == "git":
        environment.install(f"git+{repository.as_uri()}")
    else:
        environment.follow_dockerfile(EXTRAS="serve")  # CuPy is large, and of no use without a GPU.
    (packages,) = environment.folder.glob("lib/*/site-packages")
    installed = {name for name in contents(packages / "mpkc") if "__pycache__" not in name}
    assert {f"mpkc/{name}" for name in installed} <= set(zipfile.ZipFile(wheel).namelist())
    expected = answer(toy_artifact(tmp_path))
    # Only the image compiles. A hit in the session's cache needs every source file to be installed, too.
    cache = () if way == "dockerfile" else ("--cache-dir", default_cache_dir())
    built = environment.mpkc("build", tmp_path / "model", "-o", tmp_path / "installed", *SMALL, *cache)
    assert built.status == 0, built.err
    assert environment.answer(tmp_path / "installed") == expected
    assert way == "git" or list(environment.folder.glob("data/mpkc/*.zip"))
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
