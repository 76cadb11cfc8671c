"""NumPy's .npy files."""

from __future__ import annotations

import tokenize
from pathlib import Path

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import FormatError
from multigpu.files import output


def read(path: Path) -> Array:
    """Mapping the file also checks the size that its header claims, and never unpickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise FormatError(f"{path}: not a whole .npy file of numbers ({error})") from None


def check_writable(path: Path, *, overwrite: bool) -> None:
    output.check_writable(path, [".npy"], overwrite=overwrite)


def write(path: Path, x: Array, *, overwrite: bool) -> None:
    with output.writing(path, [".npy"], overwrite=overwrite) as file:
        np.save(file, x, allow_pickle=False)
