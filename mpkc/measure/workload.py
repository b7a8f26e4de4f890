"""The generation that benchmarks and profiles time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from runtime_loader.artifact.folder import Artifact
from runtime_loader.cuda.backend import CudaBackend
from runtime_loader.cuda.staging import fill_random
from runtime_loader.engine import Engine
from runtime_loader.errors import UsageError
from runtime_loader.scheduling.backend import Span
from runtime_loader.scheduling.loan import Loan
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.weights.layout import ceil_div

LONGEST_REAL_PROMPT = 8192
"""The first token is timed for one sequence of up to this many tokens."""


@dataclass(frozen=True)
class Workload:
    context: int
    new_tokens: int
    batch: int = 1
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)

    @property
    def runs_prompt(self) -> bool:
        return self.batch == 1 and self.context <= LONGEST_REAL_PROMPT

    def check(self, artifact: Artifact) -> None:
        artifact.require("generate")
        assert artifact.manifest.model is not None
        entries = artifact.manifest.kernel.entry_points
        limit, rows = artifact.manifest.model.max_seq_len, max(entry.spans for entry in entries)
        if self.context < 1 or self.context + self.new_tokens > limit:
            raise UsageError(
                f"--context {self.context} and {self.new_tokens} new tokens do not fit the artifact's --max-seq-len of "
                f"{limit}. Give a context of at least 1, and at most {limit} tokens in all."
            )
        if not 1 <= self.batch <= rows:
            raise UsageError(f"--batch {self.batch} does not fit the artifact's --max-batch. Give 1 to {rows}.")

    def prompts(self, engine: Engine) -> list[list[int]]:
        model = engine.artifact.manifest.model
        assert model is not None
        prompts = np.random.default_rng(0).integers(model.vocab_size, size=(self.batch, self.context))
        return list(prompts.tolist())

    @contextmanager
    def borrow(self, engine: Engine) -> Iterator[Loan]:
        """Takes the backend over. On a GPU, the pools are filled with noise."""
        kernel, backend = engine.artifact.manifest.kernel, engine.backend
        each = ceil_div(self.context + self.new_tokens - 1, kernel.page_tokens) * kernel.page_tokens
        with engine.exclusive(self.batch * each, self.batch, ahead=self.new_tokens) as loan:
            for rank in backend.ranks if isinstance(backend, CudaBackend) else ():
                for state, (address, units) in zip(kernel.states, rank.pools, strict=True):
                    fill_random(rank.device, address, units * state.unit_bytes // 2, 0)
                rank.device.synchronize()
            yield loan

    def spans(self, loan: Loan, prompts: list[list[int]]) -> list[Span]:
        """A span at each prompt's last token, over whatever the pools hold. They can be run again and again."""
        return [
            loan.sequence(self.context - 1).span(prompt, 1, self.new_tokens, sampling=replace(self.sampling, seed=n))
            for n, prompt in enumerate(prompts)
        ]
