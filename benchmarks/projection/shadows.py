"""Device arrays that have shapes and no memory."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from multigpu.backend.protocol import Array, DType

if TYPE_CHECKING:
    from benchmarks.projection.backend import RecordingBackend

_NOTHING = np.dtype([])
"""Its entries take no bytes, so NumPy does the arithmetic of shapes and nothing else."""


class Shadow:
    __slots__ = "_backend", "_view", "dtype", "in_runs", "shape", "size"
    flags = SimpleNamespace(c_contiguous=True, f_contiguous=True)

    def __init__(self, backend: RecordingBackend, view: Array, dtype: DType) -> None:
        self._backend, self._view, self.dtype = backend, view, dtype
        self.shape, self.size = view.shape, view.size
        self.in_runs = False
        """Whether it holds indices that count upwards in long runs."""

    @classmethod
    def of(cls, backend: RecordingBackend, shape: Any, dtype: Any) -> Shadow:
        return cls(backend, np.empty(shape, _NOTHING), np.dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Shadow:
        return Shadow(self._backend, self._view.T, self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Shadow:
        return Shadow(self._backend, self._view[key], self.dtype)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._backend.copy(values, out=self[key])

    def reshape(self, *shape: Any) -> Shadow:
        return Shadow(self._backend, self._view.reshape(*shape), self.dtype)

    def diagonal(self) -> Shadow:
        return Shadow(self._backend, self._view.diagonal(), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """This is how `to_host` reads it. Zeros are finite, and as flags they mean success."""
        self._backend.download(self)
        return np.zeros(self.shape, dtype or self.dtype)


class Namespace:
    """The part of CuPy that makes arrays."""

    ndarray = Shadow

    def __init__(self, backend: RecordingBackend) -> None:
        self._backend = backend

    def empty(self, shape: Any, dtype: Any = float, order: str = "C") -> Shadow:
        self._backend.charge("allocate")
        return Shadow.of(self._backend, shape, dtype)

    def empty_like(self, x: Shadow) -> Shadow:
        return self.empty(x.shape, x.dtype)

    def zeros(self, shape: Any, dtype: Any = float, order: str = "C") -> Shadow:
        self._backend.zero(x := self.empty(shape, dtype))
        return x
