"""Turns a Hugging Face config.json into an op graph."""

from mpkc.frontend.model import Model, lower_model

__all__ = ["Model", "lower_model"]
