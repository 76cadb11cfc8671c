"""Conversions between compressed rows and SciPy's, CuPy's or dense matrices."""

from __future__ import annotations

import copy
import sys
from typing import Any

import numpy as np
import scipy.sparse

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.reducing import all_true, any_true, is_tiny, nearby
from multigpu.backend.select import backend_of
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.data.memory_checks import check_host_room
from multigpu.runtime.data.operands import as_operand, common_dtype
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.shapes import check_shape


def _library(m: object) -> Any:
    """Return SciPy's or CuPy's sparse module if `m` is one of its matrices, and else None."""
    libraries = scipy.sparse, sys.modules.get("cupyx.scipy.sparse")
    return next((library for library in libraries if library and library.issparse(m)), None)


def is_library_matrix(m: object) -> bool:
    return _library(m) is not None


def values_of(m: Any) -> Array:
    """Return an array on the same device as `m`, from which to choose a backend."""
    return m.data if hasattr(getattr(m, "data", None), "nbytes") else np.empty(0)


def compressed(m: Any, name: str) -> Csr:
    """Convert `m` to sorted CSR on its device. The result may share its arrays, unchanged."""
    if not (library := _library(m)):
        x = as_operand(m, name)
        return csr.from_dense(
            x.reshape(check_shape(x.shape, name)).astype(common_dtype(x), copy=False)
        )
    shape = check_shape(m.shape, name)
    if m.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not {m.dtype}")
    dtype = common_dtype(m)
    _check_indices(m, name)
    if library is scipy.sparse:  # Even an empty row has an offset, and takes part in the census.
        check_host_room(24 * shape[0])
    elif is_tiny(m.data.size + shape[0] + shape[1]):  # CuPy's conversions compile for seconds.
        return csr.on_device(backend_of(m.data), compressed(m.get(), name))
    if m.dtype.kind in "iu" and m.format in ("coo", "csr", "csc", "bsr"):
        m = copy.copy(m)
        m.data = m.data.astype(dtype)  # Integer sums of duplicates could wrap round.
    m = (m if m.ndim == 2 else m.tocoo().reshape(shape)).tocsr()
    count = int(m.indptr[-1])
    a = Csr(m.indptr, m.indices[:count], m.data[:count], shape[1])
    if not _ascends(a):  # The matrix's own flag for sorted indices may be stale.
        m = library.csr_matrix(a[2::-1], shape=shape, copy=True)
        m.sum_duplicates()
        a = Csr(m.indptr, m.indices, m.data, shape[1])
    return a.astype(dtype)


def _ascends(a: Csr) -> bool:
    rises = np.concatenate([a.indptr[:1] == 0, a.indices[1:] > a.indices[:-1], a.indptr[:1] == 0])
    rises[a.indptr] = True
    return all_true(rises)


def _check_indices(m: Any, name: str) -> None:
    """Check the indices, since SciPy and CuPy do not, and a bad one reaches outside the arrays."""
    bounded = []
    if m.format == "coo":
        bounded = list(zip(getattr(m, "coords", None) or (m.row, m.col), m.shape, strict=True))
    elif m.format in ("csr", "csc", "bsr"):
        sides = np.floor_divide((1, *m.shape)[-2:], getattr(m, "blocksize", 1))
        lines, length = sides[::-1] if m.format == "csc" else sides
        (indptr,), stored = nearby(m.indptr), min(len(m.indices), len(m.data))
        if (
            len(indptr) != lines + 1
            or indptr[0]
            or indptr[-1] > stored
            or any_true(np.diff(indptr) < 0)
        ):
            raise ValueError(f"{name} is damaged: its indptr does not rise from 0 to its entries")
        bounded = [(m.indices[: int(indptr[-1])], length)]
    for indices, limit in bounded:
        if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < limit:
            raise ValueError(f"{name} is damaged: it has an index outside its shape {m.shape}")


def as_library_matrix(backend: Backend, a: Csr, blocksize: csr.Blocksize | None) -> Any:
    """Return `a` as a SciPy array, or as a CuPy matrix, which stays CSR as CuPy has no BSR."""
    m = backend.sparse.export(a)
    return m.tobsr(blocksize) if blocksize and backend.name == "cpu" else m
