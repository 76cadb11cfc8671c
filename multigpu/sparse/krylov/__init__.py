"""Iterations that only multiply by the matrix: the linear solvers, and `expm_multiply`."""
