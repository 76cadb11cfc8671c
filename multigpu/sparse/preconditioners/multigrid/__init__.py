"""Algebraic multigrid by smoothed aggregation (Vanek, Mandel and Brezina, Computing 56, 1996)."""
