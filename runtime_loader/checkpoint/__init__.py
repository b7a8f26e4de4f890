"""Reads a Hugging Face checkpoint from a folder or the Hub: small files, tensor headers and memory-mapped tensors."""

from runtime_loader.checkpoint.checkpoint import Checkpoint, open_bundle, open_checkpoint, open_source
from runtime_loader.checkpoint.header import TensorInfo
from runtime_loader.checkpoint.store import Source

__all__ = ["Checkpoint", "Source", "TensorInfo", "open_bundle", "open_checkpoint", "open_source"]
