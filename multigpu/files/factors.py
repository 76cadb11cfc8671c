"""Saved factors: a Zarr group of the mathematical factors. docs/files.md defines the format.

What one release wrote, every later one reads: a change needs a new version, beside this one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.dense.context import Context
from multigpu.dense.factorizations import portable
from multigpu.dense.factorizations.cholesky import Cholesky
from multigpu.dense.factorizations.factor import Factor
from multigpu.dense.factorizations.ldl import LDL
from multigpu.dense.factorizations.lu import LU
from multigpu.dense.factorizations.qr import QR
from multigpu.errors import FormatError
from multigpu.files import folder, format_1
from multigpu.files.blocks import write_blocks
from multigpu.files.chunking import Shape, whole_of
from multigpu.files.manifest import ADVICE, MANIFEST, SEAL
from multigpu.files.on_disk import chunk_shape, lazily
from multigpu.files.zarr_reader import ZarrFile, description_of, open_node
from multigpu.files.zarr_writer import ZarrTarget, evenly_chunked, finish_group
from multigpu.runtime.cluster.cluster import current_workers
from multigpu.runtime.execution import threads
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.execution.immediate import ProcessExecutor

_KINDS = {"Cholesky": Cholesky, "LU": LU, "QR": QR, "LDL": LDL}
_DTYPES = "float32", "float64", "complex64", "complex128"


def write(path: Path, factor: Factor, *, overwrite: bool) -> None:
    seals: dict[str, str] = {}
    description: dict[str, object] = {
        "kind": next(name for name, kind in _KINDS.items() if isinstance(factor, kind)),
        "shape": list(map(int, factor.shape)),
        "dtype": factor.dtype.name,
        "arrays": seals,
    }
    with folder.drafting(path, overwrite=overwrite) as draft:
        for name, part in portable.parts_of(factor):
            store = ZarrTarget(draft, part := evenly_chunked(part), name)
            seals[name] = store.finish(write_blocks(part, store))
            del part
        if isinstance(factor, LDL):
            description["hermitian"], description["inertia"] = portable.facts_of(factor)
        finish_group(draft, description)


def check_is_no_factor(path: Path) -> None:
    """Under the metadata of another program's array, a factor would be read as fill values."""
    if any((path / name / MANIFEST).exists() for name in ("L", "Q")):
        raise FormatError(f"{path}: it holds a saved factor, but not that one's metadata; {ADVICE}")


class SavedFactor:
    def __init__(self, path: Path, description: dict[str, Any]) -> None:
        self._path, self._description = path, description
        self._format, shape = description["format"], description.get("shape")
        self._require(description.get("kind") in list(_KINDS), "kind")
        self._require(description.get("dtype") in _DTYPES, "dtype")
        self._require(_are_counts(shape, 2), "shape")
        self._require(isinstance(description.get("arrays", {}), dict), "arrays")
        self.kind, self._dtype = description["kind"], np.dtype(description["dtype"])
        self._shape: tuple[int, int] = tuple(description["shape"])
        self._require(self.kind in ("LU", "QR") or len(set(self._shape)) == 1, "shape")

    def load(self, block: int | None) -> Factor:
        """Load it onto the current cluster, or else into this process."""
        team, (m, n), k = current_workers(), self._shape, min(self._shape)
        executor = threads.chosen.get() or (ClusterExecutor(team) if team else ProcessExecutor(CPU))
        context = Context(executor, self._dtype, block)

        def matrix(file: ZarrFile) -> Array:
            return lazily(file, chunk_shape(file)) if team else file.read(whole_of(file.shape))

        if self.kind == "QR":
            q, r = self._member("Q", (m, k), self._dtype), self._triangle("R", (k, n))
            self._require(self._format > 1 or format_1.keeps_length(q), "Q")
            return portable.qr_from(context, matrix(q), matrix(r))
        if self.kind != "LDL":
            restore = portable.lu_from if self.kind == "LU" else portable.cholesky_from
            return restore(context, self._triangles())
        hermitian, inertia = (self._description.get(key) for key in ("hermitian", "inertia"))
        self._require(isinstance(hermitian, bool), "hermitian")
        self._require(inertia is None or (_are_counts(inertia, 3) and sum(inertia) == n), "inertia")
        facts = bool(hermitian), inertia and tuple(inertia)
        a = self._member("A", (n, n), self._dtype)
        triangles = self._triangles(of=a)
        return portable.ldl_from(context, matrix(a), triangles, *facts)

    def _triangles(self, of: ZarrFile | None = None) -> portable.SavedTriangles:
        """`of` is the matrix that they factor, if that was saved too."""
        (m, n), k = self._shape, min(self._shape)
        norm = float(self._member("norm", (), np.dtype(np.float64)).read(()))
        lower = self._triangle("L", (m, k))
        if self.kind == "Cholesky":
            return portable.SavedTriangles(self._shape, norm, lower.read)
        perm = self._member("perm", (m,), np.dtype(np.int64)).read(whole_of((m,)))
        self._require((pivots := portable.pivots_for(perm, k)) is not None, "perm")
        upper = self._triangle("U", (k, n))
        if self._format == 1 and not (
            format_1.has_norm(lower, upper, norm)
            and (of is None or format_1.is_product(of, perm, lower, upper))
        ):
            raise FormatError(f"{self._path}: its arrays are not those of one factor; {ADVICE}")
        return portable.SavedTriangles(self._shape, norm, lower.read, upper.read, pivots)

    def _triangle(self, name: str, shape: Shape) -> ZarrFile:
        file, lower = self._member(name, shape, self._dtype), name == "L"
        if self._format == 1:
            unit = lower and self.kind != "Cholesky"
            self._require(format_1.is_triangle(file, lower=lower, unit=unit), name)
        return file

    def _member(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> ZarrFile:
        path = self._path / name
        described = description_of(path, node := open_node(path))
        seal = self._description.get("arrays", {}).get(name)
        if (described.get("format"), described.get(SEAL)) != (self._format, seal):
            raise FormatError(
                f"{self._path}: its {name!r} belongs to another place or save; {ADVICE}"
            )
        file = ZarrFile(path, node)
        self._require((file.shape, file.dtype) == (shape, dtype), name)
        return file

    def _require(self, valid: bool, name: str) -> None:
        if not valid:
            raise FormatError(
                f"{self._path}: the saved factor's {name!r} is damaged; copy or save it again"
            )


def _are_counts(values: object, count: int) -> bool:
    if not isinstance(values, list) or len(values) != count:
        return False
    return all(type(value) is int and value >= 0 for value in values)
