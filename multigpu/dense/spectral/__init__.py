"""Eigenvalues, singular values and the exponential of one matrix."""
