"""The sizes of a decoder, and the limits on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.layers import Heads
from mpkc.ir.cache_entry import MAX_HEAD_SIZE
from runtime_loader.artifact.settings import Lookup
from runtime_loader.errors import MpkcError

MAX_LAYERS = 1024
MAX_WIDTH = 65536
MAX_VOCABULARY = 2**21
MAX_POSITIONS = 2**24


@dataclass(frozen=True)
class Defaults:
    """What transformers assumes for a family's missing keys. None stands for a value derived from the others."""

    vocab_size: int
    intermediate_size: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    activation_key: str = "hidden_act"
    hidden_act: str = "silu"
    epsilon_key: str = "rms_norm_eps"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    overriding_keys: Mapping[str, str] = field(default_factory=dict)
    """For a usual key, the family's own, which counts if a config has both."""

    def lookup(self, name: str) -> Lookup:
        paths = (self.overriding_keys[name], name) if name in self.overriding_keys else (name,)
        return Lookup(paths=paths, name=name, default=getattr(self, name))

    @property
    def declared_length(self) -> Lookup:
        return key("max_position_embeddings", self.max_position_embeddings)


@dataclass(frozen=True)
class Dimensions:
    vocabulary: int
    layers: int
    hidden: int
    intermediate: int
    heads: Heads


def read_dimensions(config: ConfigReader, defaults: Defaults) -> Dimensions:
    hidden = config.size(defaults.lookup("hidden_size"), MAX_WIDTH)
    return Dimensions(
        vocabulary=config.size(defaults.lookup("vocab_size"), MAX_VOCABULARY),
        layers=config.size(defaults.lookup("num_hidden_layers"), MAX_LAYERS),
        hidden=hidden,
        intermediate=config.size(defaults.lookup("intermediate_size"), MAX_WIDTH),
        heads=_read_heads(config, defaults, hidden),
    )


def _read_heads(config: ConfigReader, defaults: Defaults, hidden: int) -> Heads:
    queries = config.size(defaults.lookup("num_attention_heads"), MAX_WIDTH)
    cached = config.size(key("num_key_value_heads", defaults.num_key_value_heads or queries, if_null=queries))
    default_size = defaults.head_dim or hidden // queries
    size = config.size(key("head_dim", default_size, if_null=default_size), MAX_HEAD_SIZE)
    if queries % cached:
        raise MpkcError(
            f"config.json: num_attention_heads is {queries}. It must be a multiple of num_key_value_heads, {cached}."
        )
    if size % 2:
        raise MpkcError(f"config.json: head_dim is {size}. It must be even, because RoPE rotates pairs of values.")
    if queries * size > MAX_WIDTH:
        raise MpkcError(
            f"config.json: num_attention_heads x head_dim is {queries * size}. "
            f"It must be within the limit of {MAX_WIDTH}."
        )
    return Heads(queries, cached, size)
