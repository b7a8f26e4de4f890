"""Holds transformers to an engine's choices of experts, and checks those against its own scores."""

import numpy as np
import torch
from numpy.typing import NDArray

from runtime_loader.scheduling.backend import Floats

Routes = NDArray[np.int64]
"""[router, position, choice]"""


def impose_routes(model: torch.nn.Module, routes: Routes) -> list[Floats]:
    """The list fills as the model runs."""
    scores: list[Floats] = []

    def impose(router: torch.nn.Module, inputs: object, output: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        logits, own_weights, _ = output
        experts = torch.as_tensor(routes[len(scores)], device=logits.device)
        scores.append(logits.float().cpu().numpy())
        weights = logits.float().softmax(dim=-1).gather(-1, experts)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return logits, weights.to(own_weights.dtype), experts

    for module in model.modules():
        if type(module).__name__.endswith("TopKRouter"):
            module.register_forward_hook(impose)
    return scores


def routing_gap(scores: list[Floats], rounded_scores: list[Floats], routes: Routes) -> float:
    def gap(exact: Floats, rounded: Floats, experts: Routes) -> float:
        others = exact.copy()
        np.put_along_axis(others, experts, -np.inf, axis=1)
        shortfall = others.max(axis=1) - np.take_along_axis(exact, experts, axis=1).min(axis=1)
        return float(shortfall.max() / np.abs(rounded - exact).max()) if shortfall.max() > 0 else 0.0

    return max(map(gap, scores, rounded_scores, routes))
