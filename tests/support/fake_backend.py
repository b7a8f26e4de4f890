"""An instant backend that holds a caller to the whole protocol.

Each position of a page, and each slot, stores a hash of all the tokens up to there. So reading a wrong, stale or
overwritten one fails, as does writing a shared one.
"""

import threading
import time
import zlib
from array import array
from collections import Counter
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from runtime_loader.artifact.folder import Artifact
from runtime_loader.artifact.manifest import Kernel, Manifest, ModelInfo, State
from runtime_loader.engine import Engine
from runtime_loader.scheduling import SchedulingOptions
from runtime_loader.scheduling.backend import Choice, Slots
from runtime_loader.scheduling.guide import allowed_tokens
from runtime_loader.scheduling.sampling import Sampling
from runtime_loader.weights.sources import Weights

VOCAB = 301
UNIT_BYTES = 1000


def state(kind, window=0, unit_bytes=UNIT_BYTES):
    return State(kind=kind, window=window, unit_bytes=unit_bytes, parts=())


PAGED, WINDOWED, RECURRENT = state("paged"), state("windowed", 10), state("recurrent")


class Run(NamedTuple):
    rows: list[int]
    """The rows of each span in the first step."""
    steps: int = 1
    """How many steps ran."""


def _chained(before, token):
    return hash((before, token))


def hashed_token(context, sampling, generated, vocab=VOCAB):
    salt = (None if sampling.is_greedy else sampling.seed, generated if sampling.has_penalties else None)
    return zlib.crc32(repr(salt).encode() + array("i", context).tobytes()) % vocab


def expected_answer(prompt, count, sampling=None, end_tokens=(), vocab=VOCAB):
    answer = []
    while len(answer) < count and not (answer and answer[-1] in end_tokens):
        answer.append(hashed_token([*prompt, *answer], sampling or Sampling(), len(answer), vocab))
    return answer


class FakeBackend:
    name, needs_finite_state = "a fake backend", False

    def __init__(self, *states, page_tokens=4, max_spans=4, rows=2048, capacity=100_000, vocab=VOCAB):
        """`states` are PAGED by default, and none for None. `capacity` counts UNIT_BYTES."""
        self.states = tuple(filter(None, states or [PAGED]))
        self.page_tokens, self.max_spans, self.rows = page_tokens, max_spans, rows
        self.capacity, self.vocab = capacity, vocab
        self.pools, self.sizes, self.runs = [[] for _ in self.states], [], []
        self.closed, self.expected, self.expected_runs = False, [], 0
        self.before_step = lambda: None
        """A test may wait or raise in this, which runs before each step."""
        self._in_use = threading.Lock()

    def choose(self, context, span, generated):
        """The token after `context`. None stands for logits that are not finite."""
        return hashed_token(context, span.sampling, generated, self.vocab)

    def load_weights(self, checkpoint):
        pass

    def max_rows(self, position):
        return self.rows

    def state_capacity(self):
        assert not self._in_use.locked()
        return self.capacity * UNIT_BYTES

    def resize_states(self, units):
        assert not self._in_use.locked()
        pairs = list(zip(units, self.states, strict=True))
        assert min(units) > 0 and sum(count * each.unit_bytes for count, each in pairs) <= self.state_capacity()
        self.pools = [[None] * count * (1 if each.kind == "recurrent" else self.page_tokens) for count, each in pairs]
        self.sizes.append(tuple(units))

    def run(self, spans, steps=1, *, logits=False, interrupted=lambda: False):
        assert not self.closed
        assert self._in_use.acquire(blocking=False), "two runs at once"
        rows, steps_run = [span.rows for span in spans], 0
        try:
            self._check(spans, steps)
            self.expected_runs += list(map(id, spans)) == list(map(id, self.expected))
            # Item n of a span's history is the hash of its first n tokens.
            histories = [list(accumulate(span.token_ids[: span.start], _chained, initial=0)) for span in spans]
            while steps_run < steps:
                self.before_step()
                if steps == 1:  # As a GPU's backend does, for as long as it waits.
                    interrupted(), interrupted()
                outcomes = [self._step(*pair, logits) for pair in zip(spans, histories, strict=True)]
                steps_run += 1
                yield outcomes
                pairs = list(zip(spans, outcomes, strict=True))
                if interrupted() or any(span.is_ended_by(outcome) for span, outcome in pairs):
                    break
                spans = [span.after([outcome]) for span, outcome in pairs]
        finally:
            self.runs.append(Run(rows, steps_run))
            self._in_use.release()

    def expect(self, spans):
        assert self._in_use.locked()
        self.expected = spans

    def close(self):
        assert not self.closed and not self._in_use.locked()
        self.closed = True

    def _check(self, spans, steps):
        assert steps > 0 and 0 < len(spans) <= self.max_spans and sum(x.outputs for x in spans) <= self.max_spans
        assert sum(span.rows for span in spans) <= self.max_rows(max(span.stop for span in spans))
        for span in spans:
            known = len(span.token_ids)
            assert 0 <= span.start < known and 0 <= span.generated < known and len(span.tables) == len(self.states)
            assert 0 < span.rows == len(span.fed_tokens) and all(0 <= token < self.vocab for token in span.fed_tokens)
            assert max(0, span.stop + 1 - known) <= span.outputs <= span.rows
            assert span.sampling.is_greedy or span.sampling.seed is not None
        for index, each in enumerate(self.states):
            uses = [self._units_used(each, span, span.tables[index], steps) for span in spans]
            users = Counter(unit for read, written in uses for unit in read + written)
            size = len(self.pools[index]) // (1 if each.kind == "recurrent" else self.page_tokens)
            assert all(0 <= unit < size for unit in users), "a unit outside the pool"
            assert all(users[unit] == 1 for _, written in uses for unit in written), "a shared unit would be written"

    def _units_used(self, state, span, table, steps):
        """The units that the run only reads, and those that it may write."""
        assert isinstance(table, Slots) == (state.kind == "recurrent")
        if isinstance(table, Slots):
            assert len(table.ring) > len(span.drafts), "too short a ring"
            is_read = span.start > 0 and not (span.rows == 1 and table.initial in table.ring)
            return [table.initial] * is_read, [*table.ring, *[table.snapshot] * (table.snapshot is not None)]
        size = self.page_tokens
        assert len(table) * size >= span.stop + steps - 1, "too few pages"
        first, own = _first_read(state, span.start) // size, span.start // size
        return list(table[first:own]), list(table[own:])

    def _step(self, span, history, logits):
        history[span.start :] = accumulate(span.fed_tokens, _chained, initial=history[span.start])
        for each, pool, table in zip(self.states, self.pools, span.tables, strict=True):
            if isinstance(table, Slots):
                self._step_slots(pool, table, span, history)
            else:
                self._step_pages(pool, table, span, history, _first_read(each, span.start))
        tokens, known = [*span.token_ids[: span.known], *span.drafts], span.known
        stops = range(span.stop - span.outputs + 1, span.stop + 1)
        chosen = [self.choose(tokens[:stop], span, span.generated + stop - known) for stop in stops]
        chosen = self._steered(span, chosen, stops)
        results = [
            None if token is None else self._choice(tokens[stop] if stop < known else token, span.sampling)
            for stop, token in zip(stops, chosen, strict=True)
        ]
        one_hot = np.equal.outer(chosen, range(self.vocab)).astype(np.float32) if logits else None
        return span.outcome(results, one_hot)

    def _steered(self, span, chosen, stops):
        """A token with a positive bias wins. One that is not allowed gives way to the next that is."""
        if not (span.guide or span.min_tokens or span.sampling.logit_bias) or span.stop < span.known:
            return chosen
        allowed = np.ones((1 + len(span.drafts), self.vocab), bool)
        if span.guide:
            allowed = allowed_tokens(span.guide, span.token_ids[: span.known], span.drafts)[:, : self.vocab]
        steered = []
        for token, stop in zip(chosen, stops, strict=True):
            if token is not None and stop >= span.known:
                scores = -((np.arange(self.vocab) - token) % self.vocab) / self.vocab
                for biased, bias in span.sampling.logit_bias.items():
                    scores[biased] += bias
                if span.generated + stop - span.known < span.min_tokens:
                    scores[list(span.end_tokens)] = -1e30
                token = int(np.where(allowed[stop - span.known], scores, -np.inf).argmax())
            steered.append(token)
        return steered

    def _step_slots(self, pool, slots, span, history):
        assert not span.start or pool[slots.initial] == history[span.start], "a wrong slot"
        for slot in slots.ring:
            pool[slot] = None
        for stop in range(span.stop - len(span.drafts), span.stop + 1):
            pool[slots.at(stop)] = history[stop]
        if slots.snapshot is not None and (boundary := span.stop - span.stop % self.page_tokens) > span.start:
            pool[slots.snapshot] = history[boundary]

    def _step_pages(self, pool, pages, span, history, first):
        size, held = self.page_tokens, []
        for position in range(span.start, span.stop):
            pool[pages[position // size] * size + position % size] = history[position + 1]
        for page in pages[first // size : -(-span.stop // size)]:
            held += pool[page * size : (page + 1) * size]
        assert held[first % size :][: span.stop - first] == history[first + 1 :], "a wrong page"

    def _choice(self, token, sampling):
        if sampling.logprobs is None:
            return Choice(token)
        likeliest = tuple(((token + rank) % self.vocab, -0.5 - rank) for rank in range(sampling.logprobs))
        return Choice(token, -0.5, likeliest)


def _first_read(state, position):
    return max(0, position + 1 - state.window) if state.kind == "windowed" else 0


def fake_artifact(backend, max_seq_len, short_context=None):
    """Only the fields that an engine and a server read."""
    kernel = Kernel.model_construct(
        capabilities=("generate", "logits"), page_tokens=backend.page_tokens, states=backend.states, buffers={}
    )
    model = ModelInfo.model_construct(
        name="fake", model_type="fake", vocab_size=backend.vocab, max_seq_len=max_seq_len, short_context=short_context
    )
    return Artifact(Path(), Manifest.model_construct(key="fake", kernel=kernel, model=model, files={}))


def fake_engine(backend=None, *, text=None, end_tokens=(), max_seq_len=4096, short_context=None, **options):
    """`text` is a checkpoint with a tokenizer and end tokens of its own. `options` are the keywords of `load`."""
    backend = backend or FakeBackend()
    artifact = fake_artifact(backend, max_seq_len, short_context)
    engine = Engine(artifact, Weights(None, text), backend, SchedulingOptions(**options))
    if text is None:
        engine.end_tokens = tuple(end_tokens)
        engine.generation_config = SimpleNamespace(warn_of_unapplied=lambda applied, max_seq_len: None)
    return engine


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def tokens(generation):
    return [choice.token for choice in generation]


def ask(engine, prompt_ids, count):
    """Checks the answer, and says how much of the prompt was cached."""
    generation = engine.submit(prompt_ids, max_new_tokens=count)
    assert tokens(generation) == expected_answer(prompt_ids, count)
    return generation.cached_tokens


def ask_together(engine, *requests):
    with engine.exclusive(0):
        generations = [engine.submit(prompt_ids, max_new_tokens=count) for prompt_ids, count in requests]
    assert list(map(tokens, generations)) == [expected_answer(*request) for request in requests]
    return generations


def at_step(backend, number, action):
    steps = iter(range(1, 1 << 30))
    backend.before_step = lambda: next(steps) == number and action()


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.001)
