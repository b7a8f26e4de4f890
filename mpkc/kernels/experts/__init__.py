"""Routing, and matmuls whose weights are chosen at run time."""
