"""Linear systems, inverses and least squares, on top of the factorizations."""
