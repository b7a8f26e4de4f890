"""Multi-head latent attention (MLA), in the absorbed form.

A position keeps one latent and one rotary key for all heads. `kv_b_proj` would expand the latent to each head's key
and value. Its key half multiplies the queries instead, and its value half the results, so the cache is read as it is.
"""

from dataclasses import dataclass

from mpkc.frontend.config import ConfigReader, key
from mpkc.frontend.decoder import LAYER, Decoder
from mpkc.frontend.dimensions import MAX_WIDTH
from mpkc.frontend.layers import linear, rms_norm, rotary
from mpkc.frontend.rope import RopeKeys, read_score_factor
from mpkc.ir import builder
from mpkc.ir.builder import Value, Weight
from mpkc.ir.cache_entry import MAX_HEAD_SIZE, MAX_LATENT_KEY_SIZE
from runtime_loader.errors import MpkcError
from runtime_loader.weights.layout import TILE_ROWS
from runtime_loader.weights.origins import Recipe

ATTENTION = f"{LAYER}.self_attn"
LATENT_EPSILON = 1e-6
"""The norms of the two latents ignore `rms_norm_eps`."""


@dataclass(frozen=True)
class LatentSizes:
    """The fields are config.json's keys."""

    q_lora_rank: int | None
    qk_nope_head_dim: int
    v_head_dim: int
    qk_rope_head_dim: int = 64
    kv_lora_rank: int = 512

    def read(self, config: ConfigReader) -> "LatentSizes":
        """The config's sizes, with these as the defaults."""
        latent = config.size(key("kv_lora_rank", self.kv_lora_rank), MAX_HEAD_SIZE)
        query_rank = key("q_lora_rank", self.q_lora_rank)
        sizes = LatentSizes(
            config.optional_size(query_rank) and config.size(query_rank, MAX_WIDTH),
            config.size(key("qk_nope_head_dim", self.qk_nope_head_dim), MAX_HEAD_SIZE),
            config.size(key("v_head_dim", self.v_head_dim), MAX_HEAD_SIZE),
            config.size(key("qk_rope_head_dim", self.qk_rope_head_dim), MAX_LATENT_KEY_SIZE - latent),
            latent,
        )
        for name, size in (("kv_lora_rank", latent), ("v_head_dim", sizes.v_head_dim)):
            if size % TILE_ROWS:
                raise MpkcError(f"config.json: {name} is {size}. It must be a multiple of {TILE_ROWS}.")
        if sizes.qk_rope_head_dim % 2:
            raise MpkcError(
                f"config.json: qk_rope_head_dim is {sizes.qk_rope_head_dim}. "
                "It must be even, because RoPE rotates pairs of values."
            )
        return sizes


class LatentAttention:
    def __init__(self, decoder: Decoder, sizes: LatentSizes) -> None:
        """The decoder's heads are the rotary parts alone, as `head_dim` is in transformers."""
        config, self._heads, self._sizes = decoder.config, decoder.sizes.heads.queries, sizes
        if (size := decoder.sizes.heads.size) != sizes.qk_rope_head_dim:
            raise MpkcError(f"config.json: head_dim is {size}. It must be qk_rope_head_dim, {sizes.qk_rope_head_dim}.")
        if (cached := decoder.sizes.heads.key_values) != self._heads:
            raise MpkcError(
                f"config.json: num_key_value_heads is {cached}. It must be num_attention_heads, {self._heads}."
            )
        config.expect_default(key("index_topk"), "attention that is not sparse")
        config.expect_default(key("sliding_window"), "attention over the whole context")
        self._has_bias = config.flag(key("attention_bias", False))
        self._rotate = rotary([decoder.rope], interleaved=config.flag(key("rope_interleave", True, if_null=False)))
        self._scale = (sizes.qk_nope_head_dim + sizes.qk_rope_head_dim) ** -0.5 * read_score_factor(config, RopeKeys())

    def __call__(self, x: Value) -> Value:
        latent = self._sizes.kv_lora_rank
        to_keys, to_values = self._expansions()
        plain, turned = self._split(self._queries(x), self._heads)
        queries = builder.concat(builder.matmul_by_head(plain, to_keys), turned)

        size = latent + self._sizes.qk_rope_head_dim
        plain, turned = self._split(linear(x, f"{ATTENTION}.kv_a_proj_with_mqa", size, bias=self._has_bias), 1)
        keys = builder.concat(rms_norm(plain, f"{ATTENTION}.kv_a_layernorm", LATENT_EPSILON), turned)

        attended = builder.attention(queries, builder.latent_cache_write(keys, latent), self._scale)
        values = builder.flatten(builder.matmul_by_head(attended, to_values))
        return linear(values, f"{ATTENTION}.o_proj", x.size, bias=self._has_bias)

    def _queries(self, x: Value) -> Value:
        sizes = self._sizes
        outputs = self._heads * (sizes.qk_nope_head_dim + sizes.qk_rope_head_dim)
        if sizes.q_lora_rank is None:
            return linear(x, f"{ATTENTION}.q_proj", outputs)
        narrow = linear(x, f"{ATTENTION}.q_a_proj", sizes.q_lora_rank, bias=self._has_bias)
        return linear(rms_norm(narrow, f"{ATTENTION}.q_a_layernorm", LATENT_EPSILON), f"{ATTENTION}.q_b_proj", outputs)

    def _split(self, x: Value, heads: int) -> tuple[Value, Value]:
        """Each head's start, and its end after RoPE."""
        x = builder.reshape(x, heads, size := x.size // heads)
        end = size - self._sizes.qk_rope_head_dim
        return builder.slice_last(x, 0, end), self._rotate(builder.slice_last(x, end, size))

    def _expansions(self) -> tuple[Weight, Weight]:
        """The halves of `kv_b_proj`, which has each head's rows for its key and then those for its value."""
        heads, sizes, name = self._heads, self._sizes, f"{ATTENTION}.kv_b_proj"
        latent, keys, values = sizes.kv_lora_rank, sizes.qk_nope_head_dim, sizes.v_head_dim
        whole = Weight(f"{name}.weight", (heads * (keys + values), latent)).origin
        of_keys = Recipe("transposed_head_rows", (whole,), heads=heads, rows=(0, keys))
        of_values = Recipe("head_rows", (whole,), heads=heads, rows=(keys, keys + values))
        return (
            Weight(f"{name}.keys.weight", (heads * latent, keys), views=whole.views, recipe=of_keys),
            Weight(f"{name}.values.weight", (heads * values, latent), views=whole.views, recipe=of_values),
        )
