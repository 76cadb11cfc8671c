"""Moving and masking the entries of matrices, chunk by chunk on the device that holds them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.batched.chunk import on_device
from multigpu.batched.lazy import map_batch
from multigpu.batched.spreading import with_axes
from multigpu.runtime.data.operands import broadcast_shapes
from multigpu.runtime.data.regions import even_sizes
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.monitoring.telemetry import named

_CHUNK_BYTES = 2**27


def adjoint(a: Array) -> Array:
    return (a.conj() if a.dtype.kind == "c" else a).swapaxes(-2, -1)


def _mapped(
    function: Callable[..., Array],
    operands: list[Array],
    shape: tuple[int, ...],
    whole_axes: tuple[int, ...] = (),
) -> Array:
    """Call ``function(xp, origin, *blocks)``. The result has the first operand's dtype."""
    return map_batch(
        "entries", _on_blocks, [with_axes(x, len(shape)) for x in operands], function,
        shape=shape, dtype=operands[0].dtype, whole_axes=whole_axes, flops_per_entry=0,
    )  # fmt: skip


@named("entries")
def _on_blocks(
    backend: Backend, origin: tuple[int, ...], function: Callable[..., Array], *blocks: Array
) -> Array:
    return function(backend.xp, origin, *(on_device(backend, x, x.dtype) for x in blocks))


def _offsets(xp: Any, origin: tuple[int, ...], block: Array) -> tuple[Array, Array]:
    """Return the block's rows, as a column, and its columns, counted in the whole matrix."""
    (m, n), (i, j) = block.shape[-2:], origin[-2:]
    return xp.arange(i, i + m)[:, None], xp.arange(j, j + n)


def joined(lower: Array, upper: Array) -> Array:
    """Take the entries under the diagonal from `lower`, and the others from `upper`.

    `lower` may broadcast.
    """
    return _mapped(_joined, [lower, upper], broadcast_shapes(lower.shape, upper.shape))


def _joined(xp: Any, origin: tuple[int, ...], lower: Array, upper: Array) -> Array:
    rows, columns = _offsets(xp, origin, upper)
    return xp.where(rows > columns, lower, upper)


def filled(like: Array, shape: tuple[int, ...], dtype: DType, diagonal: float = 0) -> Array:
    """Return matrices that are zero off the diagonal, of the kind of `like` and in its place."""
    executor = executor_of(like)
    if executor.backend:  # Outside a worker, a task would take its device from its arguments.
        seed = np.broadcast_to(np.zeros((), dtype), shape)
        with executor.backend.task():
            whole = _filled(diagonal, executor.backend.xp, (0, 0), seed)
        return executor.array([whole], tuple(zip(shape)), dtype)
    import dask.array as da

    count = min(math.prod(shape) * dtype.itemsize // _CHUNK_BYTES + 1, shape[-1])
    chunks = *zip(shape[:-1]), even_sizes(shape[-1], count) if count else (0,)
    seed = da.zeros(shape, dtype=dtype, chunks=chunks)
    # The seed only gives the blocks their shapes, and its type sends them to the workers.
    seed = da.Array(seed.dask, seed.name, seed.chunks, meta=executor.meta(len(shape), dtype))
    return _mapped(partial(_filled, diagonal), [seed], shape)


def _filled(diagonal: float, xp: Any, origin: tuple[int, ...], seed: Array) -> Array:
    rows, columns = _offsets(xp, origin, seed)
    out = xp.empty(seed.shape, seed.dtype)
    out[...] = (rows == columns).astype(seed.dtype) * diagonal
    return out


def identity(like: Array, n: int, dtype: DType | None = None) -> Array:
    return filled(like, (n, n), dtype or like.dtype, 1)


def padded(a: Array, length: int, axis: int) -> Array:
    """Append zeros along `axis`, which is -2 or -1, until it has this length."""
    shape = list(a.shape)
    shape[axis] = length - shape[axis]
    if not shape[axis]:
        return a
    if not a.size:
        shape[axis] = length
        return filled(a, tuple(shape), a.dtype)
    return np.concatenate([a, filled(a, tuple(shape), a.dtype)], axis)


def rows_in_order(a: Array, order: Array) -> Array:
    """Return ``a[order]`` for each matrix. `order` is on the host, and the stacks broadcast."""
    shape = *broadcast_shapes(a.shape[:-2], order.shape[:-1]), order.shape[-1], a.shape[-1]
    return _mapped(_rows_in_order, [a, order[..., None]], shape, (-2,))


def _rows_in_order(xp: Any, origin: tuple[int, ...], a: Array, order: Array) -> Array:
    batch = broadcast_shapes(a.shape[:-2], order.shape[:-2])
    (m, n), k = a.shape[-2:], order.shape[-2]
    count = math.prod(batch)
    flat = xp.broadcast_to(a, (*batch, m, n)).reshape(count, m, n)
    order = xp.broadcast_to(order, (*batch, k, 1)).reshape(count, k)
    return flat[xp.arange(count)[:, None], order].reshape(*batch, k, n)


def band_storage(a: Array, reach: int) -> Array:
    """Return the diagonals within `reach` of the main one, as `solve_banded` takes them."""
    shape = *a.shape[:-2], 2 * reach + 1, a.shape[-1]
    return _mapped(partial(_band_storage, reach), [a], shape, (-2,))


def _band_storage(reach: int, xp: Any, origin: tuple[int, ...], a: Array) -> Array:
    columns = xp.arange(a.shape[-1])
    rows = origin[-1] + columns + xp.arange(-reach, reach + 1)[:, None]
    # The unused corners repeat the diagonal's ends.
    return a[..., xp.clip(rows, 0, a.shape[-2] - 1), columns]
