"""Attention over the paged KV cache, or over a caller's."""
