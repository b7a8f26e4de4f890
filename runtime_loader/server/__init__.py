"""An HTTP server around an engine, which `lifecycle.serve` starts.

Each protocol has `parameters`, which translate a request's body to questions, and `formats`, which translate the pieces
of their answers back. Those of OpenAI's completions are at the top, and `protocol` has what all share.

Only this module can be imported without the extra `serve`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `mpkc serve` that the server itself reads."""

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256
    max_body_bytes: int = 4 << 20
    idle_seconds: float = 75.0
    """The default outlasts proxies' idle connections, so that no proxy sends a request into one that is closing."""
    cors_origins: Sequence[str] = ()
    drain_seconds: float = 60.0
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    allow_special_tokens: bool = False
