"""The adapter for artifacts of format 1. Nothing else in the loader knows how they differ.

Their kernels have no spans: a launch is either one token of each of several sequences for some steps, or a chunk of one
prompt that chooses nothing. Their only state is one pool of KV pages.
"""
