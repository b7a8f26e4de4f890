"""The keywords of `load` that shape scheduling."""

from dataclasses import dataclass
from numbers import Integral

from runtime_loader.artifact.manifest import MAX_BATCH
from runtime_loader.errors import UsageError, option
from runtime_loader.scheduling.backend import Backend


@dataclass(frozen=True, kw_only=True)
class SchedulingOptions:
    kv_cache_tokens: int | None = None
    max_batch: int | None = None
    prefill_chunk: int | None = None
    prefix_reuse: bool = True

    def __post_init__(self) -> None:
        for keyword in ("kv_cache_tokens", "max_batch", "prefill_chunk"):
            object.__setattr__(self, keyword, optional_count(keyword, getattr(self, keyword)))

    def batch_on(self, backend: Backend) -> int:
        """How many requests may run at once."""
        if self.max_batch is None or self.max_batch <= backend.max_rows:
            return self.max_batch or backend.max_rows
        rebuild = f", or rebuild with `mpkc build --max-batch {min(self.max_batch, MAX_BATCH)}`"
        raise UsageError(
            f"{option('max_batch')} is {self.max_batch}, and the artifact is built for {backend.max_rows}. "
            + (f"No build takes more than {MAX_BATCH}. " if self.max_batch > MAX_BATCH else "")
            + f"Lower it{rebuild if backend.max_rows < MAX_BATCH else ''}."
        )


def optional_count(keyword: str, value: object) -> int | None:
    """None stands for the default. A numpy integer becomes an `int`, which cannot overflow later."""
    if value is None:
        return None
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise UsageError(f"{option(keyword)} must be a whole number of at least 1, not {value!r}.")
    return int(value)
