"""Logits and tokens from the real GPU backend: `python -m tests.support.rank_program gpu|host RESULTS OUT...`."""

import pickle
import sys
from contextlib import closing
from pathlib import Path

import mpkc
from runtime_loader import Sampling
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.cuda.process_rank import ProcessRankBackend
from runtime_loader.loading import load_on_processes
from runtime_loader.scheduling import SchedulingOptions
from tests.support import host_gpu
from tests.support.grammars import END, regex_grammar
from tests.support.toys import toy_tokens


def tokens_for(device):
    """And how many of them are prefilled."""
    return (toy_tokens(120, 301), 80) if device == "gpu" else (toy_tokens(22, 301), 20)


def results(engine, device):
    """Through all three entry points, with a grammar, and after a launch that was abandoned."""
    tokens, prefill = tokens_for(device)
    grammar, sampling = regex_grammar(engine.model.vocab_size), Sampling(temperature=1.0, seed=3, logprobs=0)
    with (
        engine.exclusive(len(tokens) + 2) as loan,
        closing(loan.run([loan.sequence().span(tokens, 1, 9, outputs=1)], 9)) as run,
    ):
        next(run)
    logits = engine.logits(tokens, prefill=prefill)
    with engine.exclusive(0):
        options = {"max_new_tokens": 3, "sampling": sampling, "stop_token_ids": [END]}
        generations = [engine.submit(tokens[:n], grammar=each, **options) for n, each in ((2, None), (5, grammar))]
    return logits, list(map(list, generations))


class SharedWindow:
    """Stands for NVSHMEM's heap. Each process maps it at an address of its own."""

    def __init__(self, comm):
        from mpi4py import MPI

        self._window, self._used = MPI.Win.Allocate_shared(1 << 26, comm=comm), 0
        self._starts = [self._window.Shared_query(rank)[0].address for rank in range(comm.size)]
        self._own = self._starts[comm.rank]

    def allocate(self, size):
        start, self._used = self._used, self._used + size // 512 * 512 + 512
        return self._own + start

    def mapped(self, address, rank):
        return address - self._own + self._starts[rank]

    def close(self):
        self._window.Free()


def load_on_host(out, comm):
    def open_rank(artifact, seat, ranks):
        (device,) = host_gpu.HostMachine(host_gpu.compile_for_host(artifact.read("ir/kernel.cu").decode())).devices
        backend = ProcessRankBackend(artifact, device, ranks, 1, SharedWindow(comm))
        backend.patience_us = 2**31
        return artifact, backend

    return load_on_processes(comm, lambda: open_artifact(out), open_rank, None, SchedulingOptions(), None)


def main(device, path, *artifacts):
    from mpi4py.MPI import COMM_WORLD as comm

    found = []
    for out in artifacts:
        with (
            load_on_host(out, comm)
            if device == "host"
            else mpkc.load(out, devices=[0] * comm.size, comm=comm) as engine
        ):
            found += [] if comm.rank else [results(engine, device)]
    if comm.rank == 0:
        Path(path).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
