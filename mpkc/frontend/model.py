"""What the frontend hands to the rest of the compiler."""

from dataclasses import dataclass

from mpkc.ir.graph import Graph
from runtime_loader.artifact.settings import Setting


@dataclass(frozen=True)
class Model:
    graph: Graph
    model_type: str
    vocab_size: int
    max_positions: int
    settings: tuple[Setting, ...]
    """Everything in config.json that decides the arithmetic."""
    tied: dict[str, str]
    """Tensor names that a checkpoint may leave out, each with the tensor that the graph reads instead."""
    position_limit_reason: str | None = None
    """A noun phrase for what holds `max_positions` below the model's own context length, if anything does."""
    short_context: int | None = None
    """The length past which a sequence has other keys at all its positions."""
