"""Plumbing that every part of the loader shares."""
