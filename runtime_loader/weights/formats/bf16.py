"""BF16, the format of every matrix that is not quantized."""

from runtime_loader.weights.formats import Format


class Bf16(Format):
    name, bits = "bf16", 16


FORMAT = Bf16()
