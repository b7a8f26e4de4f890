"""BF16 in 12 bits, without loss.

A weight keeps its low byte, its sign, and three bits for the rest of its exponent. Those are an offset from the base of
its strip, which puts the strip's largest weight at the top of a window of 16 exponents.

A strip ends with four words: the base in each byte of the first, and up to three patches for weights below the window.
A patch is the weight's place, then the seven bits that its high byte is XORed with, then a 1. A strip with more such
weights has the base 0 and *spills*: its second word is all ones, and its third numbers 512 bytes with each weight's
missing four bits. The loader keeps those in a pool that grows, so the artifact fits any weights.

The columns that pad a row decode to any finite number. Operands are zero there.
"""

from runtime_loader.weights.formats import Format

SPILL_BYTES = 512
POOL_DESCRIPTION_BYTES = 128
"""A buffer of weights with this format starts with the place of its pool."""


class Bf12(Format):
    name, bits = "bf12", 12

    def row_bytes(self, columns: int, group: int) -> int:
        return super().row_bytes(columns, group) + 2


FORMAT = Bf12()
