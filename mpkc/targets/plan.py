"""The choices that a search makes for one kernel. What a plan leaves open, the passes decide as usual."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Step(_Record):
    """Applies a rule at one of the places where it can, counted in the graph's order."""

    rule: str
    site: Annotated[int, Field(ge=0, lt=2**31)]


class StagePlan(_Record):
    tasks: PositiveInt | None = None
    """The most SMs that share the stage."""
    splits: PositiveInt | None = None
    """The most parts into which attention cuts one row's cache."""
    group_heads: PositiveInt | None = None
    """The query heads that one attention task takes."""
    tiles: PositiveInt | None = None
    """The strips of weights that a warp holds in registers at once, or in a batch the tiles that it sums."""


class Plan(_Record):
    steps: tuple[Step, ...] = ()
    stages: dict[str, StagePlan] = {}
    """The settings of stages, under their names in `StageGraph.keys`."""
    ring_slots: Annotated[int, Field(ge=2)] | None = None
    copies_in_flight: Annotated[tuple[Annotated[int, Field(ge=1, le=9)], ...], Field(min_length=1)] | None = None
    max_tagged_elements: NonNegativeInt | None = None
    max_unsplit_cache_bytes: NonNegativeInt | None = None

    def with_stage(self, key: str, **changes: int) -> "Plan":
        stage = self.stages.get(key, StagePlan()).model_copy(update=changes)
        return self.model_copy(update={"stages": self.stages | {key: stage}})

    def __str__(self) -> str:
        parts = [f"{step.rule} at {step.site}" for step in self.steps]
        for key, stage in self.stages.items():
            parts += [f"{key}: {name} {value}" for name, value in stage.model_dump(exclude_none=True).items()]
        others = self.model_dump(exclude={"steps", "stages"}, exclude_none=True)
        return ", ".join([*parts, *(f"{name} {value}" for name, value in others.items())]) or "untuned"
