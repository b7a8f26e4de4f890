"""The tasks that only drafters need: hidden states by position, n-gram lookup, and steps that sample nothing."""
