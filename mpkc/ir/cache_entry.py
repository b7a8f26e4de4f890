"""What a KV cache keeps for one position of one head. kernels/attention/cache.cuh has the same sizes."""

from dataclasses import dataclass

from runtime_loader.artifact.manifest import CacheEncoding
from runtime_loader.weights.layout import round_up

MAX_HEAD_SIZE = 512
MAX_LATENT_KEY_SIZE = 640
MAX_NARROW_SIZE = 256
"""A warp's registers hold 16 keys of up to this size. Larger ones make a head *wide*."""


@dataclass(frozen=True)
class CacheEntry:
    size: int
    latent: int = 0
    """Unless it is 0, only the key is kept, and the value is this many of its first elements."""
    encoding: CacheEncoding = "bfloat16"

    @property
    def device_type(self) -> str:
        return f"CacheEntry<{self.size}, {self.latent}, {str(self.is_fp8).lower()}>"

    @property
    def is_fp8(self) -> bool:
        return self.encoding == "float8_e4m3"

    @property
    def is_wide(self) -> bool:
        return self.size > MAX_NARROW_SIZE

    @property
    def vectors(self) -> int:
        return 1 if self.latent else 2

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def padded_size(self) -> int:
        return round_up(self.size, self._grain)

    @property
    def padded_value_size(self) -> int:
        return round_up(self.value_size, self._grain)

    @property
    def bytes(self) -> int:
        return self._bytes_at(self.padded_size)

    @property
    def unpadded_bytes(self) -> int:
        return self._bytes_at(self.size)

    def _bytes_at(self, size: int) -> int:
        """A vector in FP8 has a scale of two bytes."""
        return self.vectors * (size + 2 if self.is_fp8 else 2 * size)

    @property
    def _grain(self) -> int:
        """The warps that share a vector each take whole steps of an `mma`."""
        return 16 if self.size <= 128 else 64 if self.is_wide else 32
