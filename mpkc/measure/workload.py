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
from runtime_loader.scheduling.backend import Row
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.weights.layout import ceil_div

LONGEST_REAL_PROMPT = 4096
"""Beyond this, and for a batch, the cache is filled with noise in place of running the prompt."""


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
        limit, rows = artifact.manifest.model.max_seq_len, max(1, artifact.manifest.kernel.rows("batch"))
        if self.context < 1 or self.context + self.new_tokens > limit:
            raise UsageError(
                f"--context {self.context} and {self.new_tokens} new tokens do not fit the artifact's --max-seq-len of "
                f"{limit}. Give a context of at least 1, and at most {limit} tokens in all."
            )
        if not 1 <= self.batch <= rows:
            raise UsageError(f"--batch {self.batch} does not fit the artifact's --max-batch. Give 1 to {rows}.")

    @contextmanager
    def rows(self, engine: Engine) -> Iterator[list[Row]]:
        """Takes the backend over. Each row stands at its prompt's last token, over a cache of noise."""
        manifest, backend = engine.artifact.manifest, engine.backend
        assert manifest.model is not None
        each = ceil_div(self.context + self.new_tokens - 1, manifest.kernel.page_tokens)
        prompts = np.random.default_rng(0).integers(manifest.model.vocab_size, size=(self.batch, self.context)).tolist()
        with engine.exclusive(self.batch * each * manifest.kernel.page_tokens) as pages:
            for rank in backend.ranks if isinstance(backend, CudaBackend) else ():
                numbers = rank.bound["cache_pages"] * manifest.kernel.page_bytes // 2
                fill_random(rank.device, rank.bound["cache"], numbers, 0)
                rank.device.synchronize()
            yield [
                Row(
                    token_ids=prompt,
                    cached=self.context - 1,
                    pages=pages[n * each :][:each],
                    sampling=replace(self.sampling, seed=n),
                )
                for n, prompt in enumerate(prompts)
            ]
