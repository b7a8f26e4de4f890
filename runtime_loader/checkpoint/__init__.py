"""Reads a Hugging Face checkpoint from a folder or the Hub: small files, tensor headers and memory-mapped tensors."""

from runtime_loader.checkpoint.header import TensorInfo
from runtime_loader.checkpoint.opening import open_bundle, open_checkpoint, open_source
from runtime_loader.checkpoint.reader import Checkpoint
from runtime_loader.checkpoint.source import Source

__all__ = ["Checkpoint", "Source", "TensorInfo", "open_bundle", "open_checkpoint", "open_source"]
