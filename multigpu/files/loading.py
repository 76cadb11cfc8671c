"""Reading whatever a file holds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from multigpu.dense.checks import check_block
from multigpu.errors import FormatError
from multigpu.files import formats, matrix_market, npz, table
from multigpu.files.factors import SavedFactor, check_is_no_factor
from multigpu.files.folder import draft_of
from multigpu.files.npy import NpyFile
from multigpu.files.on_disk import chunk_shape, lazily
from multigpu.files.zarr_reader import ZarrFile, description_of, open_node
from multigpu.runtime.data.operands import check_choice


def load(
    path: str | os.PathLike[str],
    *,
    chunks: Any = "auto",
    block: int | None = None,
    decimal: Literal[".", ","] | None = None,
    exact: bool = False,
) -> Any:
    """The array or the factor in a file, whose name tells its format. Nothing is unpickled.

    .npy and .zarr give a lazy Dask array, whose chunks the workers read onto their devices. Dense
    .mtx and .mtx.gz, .csv, .tsv and .txt give a NumPy matrix. Sparse .mtx and .npz give a SciPy
    sparse array. A saved factor comes onto the current cluster, or else into this process.

    Parameters
    ----------
    path
        For .npy and .zarr, on a disk that the workers share.
    chunks
        Of a Dask array, as in `dask.array`. "auto" gives 128 MiB, and cuts no matrix of a stack.
    block
        The width of a factor's block columns. Giving it spreads the factor over all the workers.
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
    block, found = check_block(block), opened(Path(path), decimal=decimal, exact=bool(exact))
    if isinstance(found, SavedFactor):
        return found.load(block)
    if isinstance(found, NpyFile | ZarrFile):
        automatic = isinstance(chunks, str) and chunks == "auto"
        return lazily(found, chunk_shape(found) if automatic else chunks)
    return found


def opened(path: Path, *, decimal: str | None = None, exact: bool = False) -> Any:
    """As `load`, but what the workers would read comes as an `OnDisk` or a `SavedFactor`."""
    if not path.exists() and path.name and draft_of(path).is_dir():
        raise FormatError(f"{path} is unfinished; if its job has stopped, run it with --resume")
    ending = formats.ZARR if path.is_dir() else formats.ending_of(path)
    if ending is None:
        raise FormatError(f"{path}: the name must end in one of {', '.join(formats.ALL)}")
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if ending == formats.ZARR:
        node = open_node(path)
        if not hasattr(node, "shape") and (description := description_of(path, node)):
            return SavedFactor(path, description)
        check_is_no_factor(path)
        return ZarrFile(path, node)
    if ending in formats.TABLES:
        return table.read(path, decimal=decimal, exact=exact)
    if ending in formats.MATRIX_MARKET:
        return matrix_market.read(path, exact=exact)
    return NpyFile(path) if ending == formats.NPY else npz.read(path)
