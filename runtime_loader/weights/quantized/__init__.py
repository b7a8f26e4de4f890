"""Quantized weights: how checkpoints store them, and the numpy reference for what the kernel makes of them."""
