"""Ops that keep a state of a fixed size for each sequence."""
