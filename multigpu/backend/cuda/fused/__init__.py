"""Kernels for stacks of small matrices, which check their matrices in the same pass."""
