"""The sampling tasks in numpy. `choose` picks a token as the kernel does, with the same noise, but by sorting."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mpkc.evaluation.tasks import Memory, Runner, reference
from mpkc.kernels.sampling.tasks import CANDIDATE_WORDS, DECISION_WORDS, Advance, FinalSampling, PartialSampling
from runtime_loader.scheduling.backend import Choice, Floats
from runtime_loader.scheduling.sampling import Sampling

_TOO_EARLY = np.float32(-1e30)


@reference.register
def _partial_sampling(stage: PartialSampling, share: int, count: int) -> Runner:
    """The candidates only save the kernel from reading all logits, so here they are left empty."""
    return lambda memory, rows: memory.mark(stage.candidates, rows, share * CANDIDATE_WORDS, CANDIDATE_WORDS)


@reference.register
def _final_sampling(stage: FinalSampling, first: int, count: int) -> Runner:
    """Only floats can be sampled, so the memory's owner calls `choose`."""

    def run(memory: Memory, rows: slice) -> None:
        if memory.rank == 0:
            offsets = memory.vector(stage.offsets) if stage.offsets else None
            memory.report_logits(rows, memory.read(stage.logits, rows)[:, : stage.vocabulary], offsets)
            memory.mark(stage.decisions, rows, count=DECISION_WORDS)

    return run


@reference.register
def _advance(stage: Advance, first: int, count: int) -> Runner:
    """The emulator moves on between steps, when all SMs have ended."""
    return lambda memory, rows: None


def choose(
    logits: Floats,
    sampling: Sampling,
    prompt: Sequence[int],
    output: Sequence[int],
    gap: int = 0,
    *,
    too_early: Sequence[int] = (),
    allowed: NDArray[np.bool_] | None = None,
) -> Choice:
    """`gap` tokens that are not known lie between the output and the one to choose. `allowed` is a grammar's mask."""
    scores: np.ndarray = logits.copy()
    scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    scores[list(too_early)] += _TOO_EARLY
    scores = _penalized(scores, sampling, prompt, output) if sampling.has_penalties else scores
    scores = scores if allowed is None else np.where(allowed[: len(scores)], scores, -np.inf)
    if not sampling.is_greedy:
        scores = scores.astype(np.float64) / sampling.temperature
        race = scores + noise(sampling.seed or 0, len(prompt) + len(output) + gap - 1, len(logits))
        scores = np.where(scores >= _lowest_kept(scores, sampling), race, -np.inf)
    return score(logits, int(scores.argmax()), sampling)


def score(logits: Floats, token: int, sampling: Sampling) -> Choice:
    """The token, with the log-probabilities that were asked for."""
    if sampling.logprobs is None:
        return Choice(token)
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
    likeliest = np.argsort(-logits, kind="stable")[: min(sampling.logprobs, np.isfinite(logits).sum())].tolist()
    return Choice(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in likeliest))


def noise(seed: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    """Gumbel noise for each token, from MurmurHash3's finalizer. `Noise` in vocabulary.cuh gives the same."""
    high, low, at = (np.array([word], np.uint32) for word in (*divmod(seed % 2**64, 2**32), position))
    inner = _mix(low ^ _mix(at))
    outer = _mix(high + _mix(inner + at))
    uniform: NDArray[np.float64] = (_mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ inner) + outer) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)


def _penalized(logits: Floats, sampling: Sampling, prompt: Sequence[int], output: Sequence[int]) -> Floats:
    scores, seen = logits.copy(), np.unique([*prompt, *output])
    scores[seen] *= np.where(scores[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    tokens, counts = np.unique(np.array(output, np.intp), return_counts=True)
    scores[tokens] -= sampling.presence_penalty + counts * sampling.frequency_penalty
    return scores


def _lowest_kept(scores: np.ndarray, sampling: Sampling) -> float:
    ranked = np.sort(scores)[::-1]
    if 0 < sampling.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[sampling.top_k - 1]]
    mass = np.exp(ranked - ranked[0])
    in_nucleus = np.cumsum(mass) - mass < sampling.top_p * mass.sum() if sampling.top_p < 1 else True
    return float(ranked[max(1, int(np.count_nonzero(in_nucleus & (mass >= sampling.min_p)))) - 1])
