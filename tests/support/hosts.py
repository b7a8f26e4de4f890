"""Artifacts for several hosts, and a way to run one without MPI."""

from dataclasses import replace
from unittest.mock import patch

from mpkc.emulator import Emulator
from mpkc.pipeline.hosts import compile_for_hosts
from mpkc.pipeline.model_source import read_text_files
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.cuda.cupy_device import CupyDevice
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.engine import Engine
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.weights.sources import find_weights
from tests.support import host_gpu
from tests.support.devices import read_model, write_model_artifact


def build_for_hosts(device, folder, hosts, **target_changes):
    """Gives a folder whose name says what it is for."""
    model, target = read_model(folder), device.target(**target_changes)
    with patch("mpkc.pipeline.hosts.compile_cached", lambda graph, target, cache: device.compile(graph, target)):
        compiled = compile_for_hosts(model.graph, target, hosts, None) if hosts > 1 else None
    compiled = compiled or device.compile(model.graph, target)
    out = write_model_artifact(
        folder, model, replace(compiled, files=compiled.files | read_text_files(open_checkpoint(folder)))
    )
    return out.rename(out.with_name(f"{folder.name} on {hosts} of {target.gpus}"))


class HostsInTurn:
    """A backend that takes each step through all hosts' backends."""

    def __init__(self, kernel, backends):
        self._last, self._all, pools = backends[0], backends, [state.pool for state in kernel.sequence_states]
        self._states = [[pools.index(state.pool) for state in host.states] for host in kernel.hosts]

    def __getattr__(self, name):
        return getattr(self._last, name)

    def resize_states(self, units):
        for backend, states in zip(self._all, self._states, strict=True):
            backend.resize_states([units[number] for number in states])

    def run(self, spans, steps=1, **options):
        for _ in range(steps):
            residuals = [None] * len(spans)
            for host in range(1, len(self._all)):
                rows = self._all[host].relay(self._own(host, [span.bare() for span in spans], residuals))
                residuals = [rows[sum(x.rows for x in spans[:n]) :][: span.rows] for n, span in enumerate(spans)]
            (outcomes,) = self._last.run(self._own(0, spans, residuals), **options)
            yield outcomes
            spans = [span.after([outcome]) for span, outcome in zip(spans, outcomes, strict=True)]

    def close(self):
        for backend in self._all:
            backend.close()

    def _own(self, host, spans, residuals):
        return [
            replace(span, tables=[span.tables[number] for number in self._states[host]], residual=residual)
            for span, residual in zip(spans, residuals, strict=True)
        ]


def load_in_turn(device, out):
    artifact, backends = open_artifact(out), []
    for host in artifact.for_each_host():
        ranks = host.manifest.kernel.requires.gpus
        if device.name == "emulator":
            backends.append(Emulator(host))
        elif device.name == "gpu":
            backends.append(CudaBackend(host, [CupyDevice(find_gpus()[0]) for _ in range(ranks)]))
        else:
            library = host_gpu.compile_for_host(host.read("ir/kernel.cu").decode())
            backends.append(CudaBackend(host, host_gpu.HostMachine(library, ranks).devices))
            backends[-1].patience_us = 30_000
        backends[-1].load_weights(find_weights(host, None).tensors)
    backend = HostsInTurn(artifact.manifest.kernel, backends)
    return Engine(artifact, find_weights(artifact.for_each_host()[0], None), backend, SchedulingOptions())
