"""An instant backend whose KV pool holds token ids. Each token that it chooses is a hash of all that it reads back
through the row's pages, so a wrong, stale or overwritten page changes the output."""

import threading
import time
import zlib
from array import array
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import Kernel, Manifest, ModelInfo
from runtime_loader.engine import Engine
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.scheduling.backend import Choice
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.weights.sources import Weights

VOCAB = 301
UNWRITTEN = -1


class Prefill(NamedTuple):
    first_position: int
    tokens: int


class Decode(NamedTuple):
    rows: int
    steps: int
    """Those that ran."""


def hashed_token(context, sampling, generated, vocab=VOCAB):
    salt = (None if sampling.is_greedy else sampling.seed, generated if sampling.has_penalties else None)
    return zlib.crc32(repr(salt).encode() + array("i", context).tobytes()) % vocab


def expected_answer(prompt, count, sampling=None, end_tokens=(), vocab=VOCAB):
    answer = []
    while len(answer) < count and not (answer and answer[-1] in end_tokens):
        answer.append(hashed_token([*prompt, *answer], sampling or Sampling(), len(answer), vocab))
    return answer


class FakeBackend:
    name, capabilities = "a fake backend", ("generate", "logits", "stale_pages")

    def __init__(self, *, page_tokens=4, max_rows=4, max_prefill_tokens=2048, capacity=100_000, vocab=VOCAB):
        self.page_tokens, self.max_rows, self.max_prefill_tokens = page_tokens, max_rows, max_prefill_tokens
        self.capacity, self.vocab = capacity, vocab
        self.pool, self.sizes, self.launches = [], [], []
        self.closed = False
        self.before_step = lambda: None
        """Runs before each step and each chunk. A test may wait or raise in it."""
        self._in_use = threading.Lock()

    def choose(self, context, row, generated):
        return hashed_token(context, row.sampling, generated, self.vocab)

    def load_weights(self, checkpoint):
        pass

    def page_capacity(self):
        assert not self._in_use.locked()
        return self.capacity

    def resize_cache(self, pages):
        assert 0 < pages <= self.capacity and not self._in_use.locked()
        self.pool = [UNWRITTEN] * (pages * self.page_tokens)
        self.sizes.append(pages)

    def prefill(self, token_ids, first_position, pages, ahead=0):
        assert 0 < len(token_ids) <= self.max_prefill_tokens
        self._begin_launch()
        try:
            self.before_step()
            self._read(pages, first_position)
            for position, token in enumerate(token_ids, first_position):
                self._write(pages, position, token)
            self.launches.append(Prefill(first_position, len(token_ids)))
        finally:
            self._in_use.release()

    def decode(self, rows, steps, interrupted=lambda: False):
        self._check_rows(rows, steps)
        self._begin_launch()
        steps_run, chosen = 0, [None] * len(rows)
        try:
            while steps_run < steps:
                self.before_step()
                chosen = [self._step(row, row.cached + steps_run, last) for row, last in zip(rows, chosen, strict=True)]
                steps_run += 1
                yield chosen
                if interrupted() or any(c and c.token in row.end_tokens for row, c in zip(rows, chosen, strict=True)):
                    break
        finally:
            self.launches.append(Decode(len(rows), steps_run))
            self._in_use.release()

    def logits(self, rows, steps):
        """One-hot, at the token that `decode` would choose."""
        self._check_rows(rows, steps)
        logits = np.zeros((steps, len(rows), self.vocab), np.float32)
        for step in range(steps):
            for index, row in enumerate(rows):
                position = row.cached + step
                self._write(row.pages, position, row.token_ids[position])
                logits[step, index, self.choose(self._read(row.pages, position + 1), row, 0)] = 1
        return logits

    def close(self):
        assert not self.closed and not self._in_use.locked()
        self.closed = True

    def _begin_launch(self):
        assert not self.closed
        assert self._in_use.acquire(blocking=False), "two launches at once"

    def _check_rows(self, rows, steps):
        assert 0 < len(rows) <= self.max_rows and steps > 0
        listed = [page for row in rows for page in row.pages]
        for row in rows:
            assert 0 <= row.cached < len(row.token_ids) and 0 <= row.generated < len(row.token_ids)
            assert len(row.pages) * self.page_tokens >= row.cached + steps, "too few pages"
            assert self._read(row.pages, row.cached) == list(row.token_ids[: row.cached]), "a wrong page"
            written = set(row.pages[row.cached // self.page_tokens :])
            assert sum(page in written for page in listed) == len(written), "a shared page would be written"

    def _step(self, row, position, last_choice):
        known = len(row.token_ids)
        self._write(row.pages, position, row.token_ids[position] if position < known else last_choice.token)
        if position < known - 1:
            return None
        assert row.sampling.is_greedy or row.sampling.seed is not None
        token = self.choose(self._read(row.pages, position + 1), row, row.generated + position + 1 - known)
        if row.sampling.logprobs is None:
            return Choice(token)
        likeliest = tuple(((token + rank) % self.vocab, -0.5 - rank) for rank in range(row.sampling.logprobs))
        return Choice(token, -0.5, likeliest)

    def _write(self, pages, position, token):
        page, offset = divmod(position, self.page_tokens)
        assert pages[page] >= 0 and 0 <= token < self.vocab
        self.pool[pages[page] * self.page_tokens + offset] = token

    def _read(self, pages, count):
        size, tokens = self.page_tokens, []
        for page in pages[: -(-count // size)]:
            tokens += self.pool[page * size : (page + 1) * size]
        assert len(tokens) >= count and UNWRITTEN not in tokens[:count], "a position was read before it was written"
        return tokens[:count]


def fake_artifact(backend, max_seq_len):
    """Only the fields that an engine reads."""
    kernel = Kernel.model_construct(capabilities=backend.capabilities, page_tokens=backend.page_tokens, page_bytes=1000)
    model = ModelInfo.model_construct(name="fake", vocab_size=backend.vocab, max_seq_len=max_seq_len)
    return Artifact(Path(), Manifest.model_construct(kernel=kernel, model=model, files={}))


def fake_engine(backend=None, *, text=None, end_tokens=(), max_seq_len=4096, **options):
    """`text` is a checkpoint with a tokenizer and end tokens of its own. `options` are the keywords of `load`."""
    backend = backend or FakeBackend()
    engine = Engine(fake_artifact(backend, max_seq_len), Weights(None, text), backend, SchedulingOptions(**options))
    if text is None:
        engine.end_tokens = tuple(end_tokens)
        engine.generation_config = SimpleNamespace(warn_of_unapplied=lambda applied, max_seq_len: None)
    return engine


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.001)
