"""Reading whatever a file holds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from multigpu.errors import FormatError
from multigpu.files import formats, matrix_market, npz, table
from multigpu.files.folder import draft_of
from multigpu.files.npy import NpyFile
from multigpu.files.on_disk import chunk_shape, lazily
from multigpu.files.zarr_reader import ZarrFile, open_node
from multigpu.runtime.operands import check_choice


def load(
    path: str | os.PathLike[str],
    *,
    chunks: Any = "auto",
    decimal: Literal[".", ","] | None = None,
    exact: bool = False,
) -> Any:
    """The array in a file, whose name tells its format. Nothing is unpickled.

    .npy and .zarr give a lazy Dask array, whose chunks the workers read onto their devices. Dense
    .mtx and .mtx.gz, .csv, .tsv and .txt give a NumPy matrix. Sparse .mtx and .npz give a SciPy
    sparse array.

    Parameters
    ----------
    path
        For .npy and .zarr, on a disk that the workers share.
    chunks
        Of a Dask array, as in `dask.array`. "auto" gives 128 MiB, and cuts no matrix of a stack.
    decimal
        The decimal mark of a table. It is needed only where the table could be read two ways.
    exact
        Read text as whole numbers of any size, into a dense array of Python integers.

    Raises
    ------
    FormatError
        If the file is damaged, unfinished or ambiguous. Damage in a chunk shows when it is read.
    """
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    found = opened(Path(path), decimal=decimal, exact=bool(exact))
    if isinstance(found, NpyFile | ZarrFile):
        automatic = isinstance(chunks, str) and chunks == "auto"
        return lazily(found, chunk_shape(found) if automatic else chunks)
    return found


def opened(path: Path, *, decimal: str | None = None, exact: bool = False) -> Any:
    """As `load`, but what that reads lazily comes as an `OnDisk`."""
    if not path.exists() and path.name and draft_of(path).is_dir():
        raise FormatError(f"{path} is unfinished; if its job has stopped, run it with --resume")
    ending = formats.ZARR if path.is_dir() else formats.ending_of(path)
    if ending is None:
        raise FormatError(f"{path}: the name must end in one of {', '.join(formats.ALL)}")
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if ending == formats.ZARR:
        return ZarrFile(path, open_node(path))
    if ending in formats.TABLES:
        return table.read(path, decimal=decimal, exact=exact)
    if ending in formats.MATRIX_MARKET:
        return matrix_market.read(path, exact=exact)
    return NpyFile(path) if ending == formats.NPY else npz.read(path)
