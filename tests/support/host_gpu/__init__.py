"""Runs an artifact's real device source on the CPU, under the real GPU backend. Only ptx.cuh is replaced."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from mpkc.codegen.nvrtc import read_headers
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.engine import Engine
from runtime_loader.errors import MpkcError
from runtime_loader.functions import Function
from runtime_loader.loading import backend_for, launcher_for
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.weights.sources import find_weights
from tests.support.sharing import exclusive_folder

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "g++")
FLAGS = [
    "-std=c++20",
    "-fPIC",
    "-fno-semantic-interposition",
    "-fno-strict-aliasing",
    "-fno-gnu-unique",
    "-fcf-protection=none",
    "-w",
]
SANITIZE = ["-g", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes, _libc.free.argtypes = ctypes.c_void_p, [ctypes.c_size_t], [ctypes.c_void_p]


def compile_for_host(source, flags=(), edit=None):
    """`edit` is (header, old text, new text): a planted fault."""
    # The simulator takes most of the time that a kernel runs, and the kernel most of the time to compile.
    simulator = _compile("", ("-O2", *flags, "-c", "launch.cpp"))
    library = ctypes.CDLL(_compile(source, ("-Og", *flags, "-shared", "kernels.cpp", simulator), edit))
    library.launch.restype = ctypes.c_char_p
    return library


def _compile(source, arguments, edit=None):
    """Once in a session."""
    with exclusive_folder(hashlib.sha256(repr((source, arguments, edit)).encode()).hexdigest()) as folder:
        if not (folder / "compiled").exists():
            _write_sources(folder, source, edit)
            subprocess.run([COMPILER, *FLAGS, "-I.", *arguments, "-o", "compiled"], cwd=folder, check=True)
    return str(folder / "compiled")


def _write_sources(folder, source, edit):
    for name, text in read_headers().items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text)
    shutil.copytree(HERE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__*"))
    (folder / "kernel.cu").write_text(source)
    if edit:
        name, old, new = edit
        text = (folder / name).read_text()
        assert text.count(old) == 1, f"{name} has changed: plant another fault"
        (folder / name).write_text(text.replace(old, new))


class HostMachine:
    """One thread runs the kernels of all its ranks. Cooperative ones start once every rank has launched its own."""

    def __init__(self, library, ranks=1, seed=0, late_rank=None, memory=4 << 30):
        self.library, self.seed, self.late_rank = library, seed, late_rank
        self.devices = [HostDevice(self, index, memory) for index in range(ranks)]
        self._thread, self._launches, self._gathered = ThreadPoolExecutor(1), [], []

    def launch(self, kernel, blocks, threads, shared_bytes, argument):
        self._gathered.append(((kernel.encode(), blocks, threads, shared_bytes), argument))
        if not shared_bytes or len(self._gathered) == len(self.devices):
            self._start()

    def is_idle(self):
        self._start()
        return all(launch.done() for launch in self._launches)

    def synchronize(self):
        self._start()
        while self._launches:
            failure = self._launches.pop(0).result()
            assert not failure, failure.decode()

    def _start(self):
        if not self._gathered:
            return
        (shape, *_), arguments = zip(*self._gathered, strict=True)
        self._gathered, self.seed = [], self.seed + 1
        ranks = b"".join(arguments), len(arguments[0]), len(arguments), -1 if self.late_rank is None else self.late_rank
        self._launches.append(self._thread.submit(self.library.launch, *shape, *ranks, self.seed))


class HostDevice:
    name, limits_launch_time = "a simulated GPU", False

    def __init__(self, machine, index, memory):
        self.machine, self.index, self.memory = machine, index, memory
        self.is_idle, self.synchronize = machine.is_idle, machine.synchronize
        self.allocations, self.reached, self.loaded_kernels, self.streams = {}, set(), set(), []

    def on_stream(self, stream):
        self.streams.append(stream)
        return nullcontext()

    def load_module(self, cubin):
        assert cubin.startswith(b"\x7fELF")

    def load_kernel(self, kernel, shared_bytes):
        self.loaded_kernels.add(kernel)

    def reach(self, index):
        self.reached.add(index)

    def free_bytes(self):
        return self.memory - sum(self.allocations.values())

    def allocate(self, size):
        if size > self.free_bytes():
            raise MpkcError("CUDA failed on a simulated GPU: out of memory.")
        address = _libc.malloc(max(size, 1))
        ctypes.memset(address, 0xFF, size)
        self.allocations[address] = size
        return address

    def free(self, address):
        self.synchronize()
        del self.allocations[address]
        _libc.free(address)

    def allocate_mapped(self, words):
        address = self.allocate(4 * words)
        return np.ctypeslib.as_array((ctypes.c_int32 * words).from_address(address)), address

    def clear(self, address, size):
        self.synchronize()
        ctypes.memset(address, 0, size)

    def upload(self, address, source):
        self.synchronize()
        self.upload_beside_kernel(address, source)

    def upload_beside_kernel(self, address, source):
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target, address):
        self.synchronize()
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def copy(self, target, source, size):
        self.synchronize()
        ctypes.memmove(target, source, size)

    def wait_for_gpu(self, index):
        self.synchronize()

    def launch(self, kernel, blocks, threads, argument, shared_bytes=0):
        if shared_bytes and len(self.machine.devices) > 1:
            assert kernel in self.loaded_kernels, "loading it now could wait for the ranks that already run"
        self.machine.launch(kernel, blocks, threads, shared_bytes, argument)

    def close(self):
        for address in list(self.allocations):
            self.free(address)


def load_function_on_host(out, weights=None, *, seed=0, flags=(), edit=None):
    artifact = open_artifact(out)
    (device,) = HostMachine(
        compile_for_host(artifact.read("ir/kernel.cu").decode(), tuple(flags), edit), seed=seed
    ).devices
    launcher = launcher_for(artifact, device, find_weights(artifact, weights).tensors)
    launcher.patience_us = 30_000
    return Function(artifact.manifest.kernel, launcher)


def load_on_host(out, weights=None, *, lora=None, seed=0, late_rank=None, flags=(), edit=None, **options):
    artifact = open_artifact(out)
    library = compile_for_host(artifact.read("ir/kernel.cu").decode(), tuple(flags), edit)
    backend = backend_for(
        artifact, HostMachine(library, artifact.manifest.kernel.requires.gpus, seed, late_rank).devices
    )
    backend.patience_us = 30_000
    found = find_weights(artifact, weights, lora)
    backend.load_weights(found.tensors)
    return Engine(artifact, found, backend, SchedulingOptions(**options))
