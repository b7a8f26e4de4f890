"""Matmuls with a weight, in one form for each number of rows."""
