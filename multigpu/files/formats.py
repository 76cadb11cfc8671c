"""Choosing a reader by a file's name."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from multigpu.errors import FormatError
from multigpu.files import matrix_market, npy

_READERS = {".mtx": matrix_market.read, ".mtx.gz": matrix_market.read, ".npy": npy.read}


def read(path: Path) -> Any:
    """A NumPy array or a SciPy sparse array."""
    for ending, reader in _READERS.items():
        if path.name.lower().endswith(ending):
            return reader(path)
    raise FormatError(f"{path}: the name must end in one of {', '.join(_READERS)}")
