"""Holds the routers of transformers to an engine's choices of experts, and judges those choices.

Routers differ in all but one thing: each chooses with `topk`. So only that call is answered, and the router's own code
does the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from runtime_loader.scheduling.backend import Floats

Routes = NDArray[np.int64]
"""The experts that an engine chose, as [router, position, choice]."""


@dataclass(frozen=True)
class Ranking:
    """What a router would have chosen by."""

    experts: Floats
    """[position, expert]"""
    groups: Floats
    """[position, group]. A router without groups has one."""
    chosen_groups: int


def impose_routes(model: torch.nn.Module, routes: Routes) -> list[Ranking]:
    """Makes the model's routers choose `routes`. The returned list fills as the model runs."""
    rankings: list[Ranking] = []

    def hold(router: torch.nn.Module) -> None:
        forward, experts = router.forward, next(len(weight) for weight in router.parameters() if weight.ndim == 2)

        def imposed(*args: Any, **kwargs: Any) -> Any:
            with _ImposedChoice(routes[len(rankings)], experts, rankings.append):
                return forward(*args, **kwargs)

        router.forward = imposed

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            hold(module)
    return rankings


class _ImposedChoice(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, chosen: Routes, experts: int, record: Callable[[Ranking], None]) -> None:
        super().__init__()
        self._chosen, self._experts, self._record = chosen, experts, record
        self._logits: dict[torch.Tensor, torch.Tensor] = {}
        self._groups = np.zeros((len(chosen), 1), np.float32), 1

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name == "softmax":  # It keeps the order, and errors are more even before it.
            self._logits[result] = args[0]
        if name != "topk" or args[0].ndim != 2:
            return result
        scores = args[0]
        ranks = self._logits.get(scores, scores).float().cpu().numpy()
        if scores.shape[1] == self._experts:
            self._record(Ranking(ranks, *self._groups))
            places = torch.as_tensor(self._chosen, device=scores.device)
        else:  # Every group stays in the race, so that the experts' ranks arrive unmasked.
            self._groups = ranks, result.indices.shape[1]
            places = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        return type(result)((scores.gather(1, places), places))


def routing_gap(exact: Ranking, rounded: Ranking, chosen: Routes) -> float:
    """The most by which a choice falls short of what it passed over, in BF16's largest errors.

    The engine names only experts. Groups in which it chose none may have competed too, so each position counts with the
    groups that explain its choice best.
    """
    positions, groups = exact.groups.shape
    is_chosen = np.zeros(exact.experts.shape, bool)
    np.put_along_axis(is_chosen, chosen, True, axis=1)
    is_used = is_chosen.reshape(positions, groups, -1).any(axis=2)
    if (is_used.sum(axis=1) > exact.chosen_groups).any() or (is_chosen.sum(axis=1) < chosen.shape[1]).any():
        return np.inf
    excess = _excess(exact.experts, rounded.experts, is_chosen).reshape(positions, groups, -1).max(axis=2)

    def gap_within(limit: Floats) -> Floats:
        """If the other groups are the best of those whose experts exceed the choice by no more than `limit`."""
        priority = np.where(is_used, np.inf, np.where(excess <= limit[:, None], exact.groups, -np.inf))
        competes = np.argsort(np.argsort(-priority, axis=1), axis=1) < exact.chosen_groups
        return np.asarray(np.where(competes, excess, _excess(exact.groups, rounded.groups, competes)).max(axis=1))

    return float(np.min([gap_within(limit) for limit in excess.T], axis=0).max())


def _excess(exact: Floats, rounded: Floats, is_chosen: NDArray[np.bool_]) -> Floats:
    """How far each that was passed over ranks above the worst of the chosen, or 0."""
    above = np.where(is_chosen, 0, exact - np.where(is_chosen, exact, np.inf).min(axis=1, keepdims=True))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(above > 0, above / np.abs(rounded - exact).max(), 0)
