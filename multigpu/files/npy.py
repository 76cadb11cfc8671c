"""NumPy's .npy files."""

from __future__ import annotations

import os
import tokenize
import uuid
from pathlib import Path

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import FormatError


def read(path: Path) -> Array:
    """Mapping the file also checks the size that its header claims, and never unpickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise FormatError(f"{path}: not a whole .npy file of numbers ({error})") from None


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Raise now what `write` would raise after the work is done."""
    if path.suffix.lower() != ".npy":
        raise ValueError(f"{path}: the output's name must end in .npy")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass --overwrite")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}; make it first")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write in {path.parent}; choose another folder")


def write(path: Path, x: Array, *, overwrite: bool) -> None:
    """The file appears whole or not at all."""
    check_writable(path, overwrite=overwrite)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            np.save(file, x, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # claims the name, if nobody has meanwhile
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
