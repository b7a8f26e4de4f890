"""The residual as it enters and leaves the layers of one host."""
