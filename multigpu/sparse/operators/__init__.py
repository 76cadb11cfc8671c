"""Whatever a solver can multiply by: sparse and dense matrices, and functions."""
