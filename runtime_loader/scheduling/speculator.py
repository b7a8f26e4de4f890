"""Decides whether the next run of some decoding requests is one of rounds, and gets their state ready for it."""

from collections.abc import Collection, Sequence
from statistics import fmean

from runtime_loader.artifact.manifest import Manifest
from runtime_loader.scheduling.backend import Backend, Outcome
from runtime_loader.scheduling.kv_cache import KvCache
from runtime_loader.scheduling.request import Request
from runtime_loader.scheduling.rounds import DrafterState, drafts_that_fit, make_room
from runtime_loader.scheduling.speculation_policy import SpeculationPolicy

_MAX_POSITIONS = 1024
"""Of one run. The host clears a result for each row of as many rounds."""


class Speculator:
    def __init__(self, backend: Backend, manifest: Manifest, cache: KvCache, policy: SpeculationPolicy) -> None:
        assert manifest.kernel.drafter
        self._backend, self._manifest, self._drafter = backend, manifest, manifest.kernel.drafter
        self._cache, self._policy = cache, policy
        self._wanted_rounds, self._drafts = False, 0

    @property
    def wants_a_change(self) -> bool:
        return self._policy.wants_rounds != self._wanted_rounds

    def suits(self, requests: Collection[Request]) -> bool:
        return all(request.is_decoding for request in requests) and self._most_drafts(requests)[0] > 0

    def start(self, requests: Sequence[Request]) -> tuple[int, int]:
        """Gives the drafts of each round and the positions of the run, or zeros for plain steps."""
        self._policy.start([len(request.token_ids) for request in requests])
        self._wanted_rounds = self._policy.wants_rounds
        self._drafts, steps = self._prepare(requests) if self._wanted_rounds else (0, 0)
        return self._drafts, steps

    def note(self, outcomes: Sequence[Outcome]) -> None:
        if self._drafts:
            self._policy.note_round(fmean(outcome.fed for outcome in outcomes))
        else:
            self._policy.note_step()

    def end(self) -> None:
        self._policy.end()

    def _most_drafts(self, requests: Collection[Request]) -> tuple[int, int]:
        return drafts_that_fit(self._manifest, [request.state.length for request in requests])

    def _prepare(self, requests: Sequence[Request]) -> tuple[int, int]:
        states = []
        for request in requests:
            request.drafter = request.drafter or DrafterState(
                self._drafter, self._cache, request.state, request.token_ids
            )
            if not request.drafter.catch_up(self._backend, request.token_ids):
                return 0, 0
            states.append(request.drafter)
        self._policy.note_caught_up()
        drafts, steps = self._most_drafts(requests)
        steps = min(steps, _MAX_POSITIONS, *(request.steps_on_its_state for request in requests))
        steps = make_room(states, steps, drafts, may_evict=not any(request.end_tokens for request in requests))
        return (drafts, steps) if steps else (0, 0)
