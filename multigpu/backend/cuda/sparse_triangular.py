"""Sparse triangular solves, whose analysis is kept."""

from __future__ import annotations

import cupy
import numpy as np
from nvmath.bindings import cusparse

from multigpu.backend.cuda import descriptors
from multigpu.backend.cuda.descriptors import DEFAULT, PLAIN, TYPE, Descriptor, Handle
from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr

_ALL_VALUES = 0


class Triangular:
    """An analysis serves one number of right-hand sides. Those for one and the latest are kept."""

    def __init__(self, handle: Handle, a: Csr, lower: bool) -> None:
        self._handle, self._a, self._lower = handle, a, lower
        self._analyses: dict[int, _Analysis] = {}

    def solve(self, b: Array, out: Array) -> None:
        b, out = descriptors.flat(b), descriptors.flat(out)
        if not b.size:
            return
        if b.ndim not in self._analyses or self._analyses[b.ndim].shape != b.shape:
            self._analyses.pop(b.ndim, None)
            self._analyses[b.ndim] = _Analysis(self._handle(), self._a, self._lower, b, out)
        self._analyses[b.ndim].solve(self._handle(), b, out)

    def update(self, a: Csr) -> None:
        self._a = a
        for analysis in self._analyses.values():
            analysis.update(self._handle(), a.data)


class _Analysis:
    def __init__(self, handle: int, a: Csr, lower: bool, b: Array, out: Array) -> None:
        self.shape, vector = b.shape, b.ndim == 1
        name, ops = ("sp_sv", [PLAIN]) if vector else ("sp_sm", [PLAIN, PLAIN])
        create, destroy, size, analyse, self._solve = (
            getattr(cusparse, f"{name}_{step}")
            for step in ("create_descr", "destroy_descr", "buffer_size", "analysis", "solve")
        )
        self._update = getattr(cusparse, f"{name}_update_matrix")
        self._point = cusparse.dn_vec_set_values if vector else cusparse.dn_mat_set_values

        matrix = self._matrix = descriptors.sparse(a)
        fill = np.array(cusparse.FillMode.LOWER if lower else cusparse.FillMode.UPPER, np.int32)
        attribute = cusparse.SpMatAttribute.FILL_MODE
        cusparse.sp_mat_set_attribute(matrix.address, attribute, fill.ctypes.data, fill.nbytes)
        self._b, self._out = descriptors.dense(b), descriptors.dense(out)
        self._state = Descriptor(create(), destroy, matrix)
        one, _ = descriptors.one_and_zero(a.dtype)
        operands = one, matrix.address, self._b.address, self._out.address
        self._arguments = *ops, *operands, TYPE[a.dtype.char], DEFAULT, self._state.address
        self._workspace = descriptors.workspace(size(handle, *self._arguments))
        analyse(handle, *self._arguments, self._workspace.ptr)
        self._last_use = cupy.cuda.Event(disable_timing=True)

    def update(self, handle: int, values: Array) -> None:
        cupy.cuda.get_current_stream().wait_event(self._last_use)
        cusparse.sp_mat_set_values(self._matrix.address, values.data.ptr)
        self._matrix.keeps = self._matrix.keeps._replace(data=values)
        self._update(handle, self._state.address, values.data.ptr, _ALL_VALUES)
        cupy.cuda.get_current_stream().record(self._last_use)

    def solve(self, handle: int, b: Array, out: Array) -> None:
        stream = cupy.cuda.get_current_stream()
        stream.wait_event(self._last_use)  # the workspace may be busy on another stream
        self._point(self._b.address, b.data.ptr)
        self._point(self._out.address, out.data.ptr)
        self._solve(handle, *self._arguments)
        stream.record(self._last_use)
