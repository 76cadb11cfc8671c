"""Telling a file's format by its name."""

from __future__ import annotations

from pathlib import Path

NPY, ZARR, NPZ = ".npy", ".zarr", ".npz"
MATRIX_MARKET = ".mtx", ".mtx.gz"
TABLES = ".csv", ".tsv", ".txt"
DENSE = NPY, ZARR, *MATRIX_MARKET, *TABLES
SPARSE = NPZ, *MATRIX_MARKET
ALL = *DENSE, NPZ


def ending_of(path: Path) -> str | None:
    return next((ending for ending in ALL if path.name.lower().endswith(ending)), None)
