"""SciPy's sparse .npz files. SciPy trusts their sizes and indices, so those are checked here."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import scipy.sparse

from multigpu.backend.select import CPU
from multigpu.errors import FormatError
from multigpu.files.npy import read_header

_INDICES = {f"{name}.npy" for name in ("indices", "indptr", "row", "col", "coords", "offsets")}


def read(path: Path) -> Any:
    """A sparse array, in the format that it was saved in."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_members(path, archive)
            file.seek(0)
            matrix = scipy.sparse.load_npz(file)
            if hasattr(matrix, "check_format"):
                matrix.check_format(full_check=True)
            return getattr(scipy.sparse, f"{matrix.format}_array")(matrix)
        except FormatError:
            raise
        except Exception as error:  # of a dozen classes, from zipfile, zlib, NumPy and SciPy
            raise FormatError(f"{path}: not a whole sparse .npz file ({error!s:.200})") from None


def _check_members(path: Path, archive: zipfile.ZipFile) -> None:
    if "format.npy" not in archive.namelist():
        raise FormatError(f"{path}: it holds no SciPy sparse matrix; save dense arrays as .npy")
    claimed, free = sum(member.file_size for member in archive.infolist()), CPU.memory().free
    if claimed > free:
        raise FormatError(f"{path}: it unpacks to {claimed:,} bytes, and {free:,} are free")
    for member in archive.infolist():
        with archive.open(member) as file:
            named = member.filename == "format.npy"
            header = read_header(path / member.filename, file, member.file_size, numbers=not named)
        if member.filename in _INDICES and header.dtype.kind not in "iu":
            raise FormatError(f"{path}: {member.filename} holds {header.dtype}, not integers")
