"""The CPU backend, on NumPy and SciPy."""
