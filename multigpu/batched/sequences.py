"""Time-ordered products of matrices and of their exponentials, by a scan.

Short runs of steps are multiplied up, and then runs of their products, so one long sequence is as
parallel as many short ones. Time is axis -3, and a state is a sequence of one (n, 1) matrix.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.fused_protocol import FusedStacks
from multigpu.backend.protocol import Array, Backend
from multigpu.batched.chunk import Chunk
from multigpu.batched.expm import NOMINAL_PRODUCTS, exponentials
from multigpu.batched.lazy import chunked_like, common_chunks, map_chunks
from multigpu.batched.slab import current_slab
from multigpu.batched.spreading import OfBlocks, lazily_over_stack, with_axes
from multigpu.runtime.data.alignment import by_name
from multigpu.runtime.data.operands import as_operand, common_dtype, is_dask
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.monitoring.telemetry import flops_in, named

_SLICE_BYTES = 2**29
"""No more exponentials than this are stored at once."""
_RUN = 16
"""So many steps are multiplied one after another, and the runs side by side."""


def ordered_product(a: Any, *, cumulative: bool = False) -> Array:
    """``a[t-1] @ ... @ a[1] @ a[0]`` for each sequence of a stack: later matrices act later.

    Lazy on a Dask array, whose chunks stay where they are even if they cut the sequences. NaN and
    infinity spread to the products that they are part of, and to no others.

    Parameters
    ----------
    a : (..., t, n, n)
    cumulative
        Whether to give the product up to and including each step, as (..., t, n, n).

    Returns
    -------
    (..., n, n)
        The identity, if t is 0.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.ordered_product([[[1, 1], [0, 1]], [[2, 0], [0, 1]]])
    array([[2., 2.],
           [0., 1.]])
    """
    return _along_time(_sequences(a), None, exponentiate=False, cumulative=bool(cumulative))


@by_name(a="t m n", state="n")
def propagate(a: Any, state: Any = None, *, cumulative: bool = False) -> Array:
    """``ordered_product(expm(a))``, applied to `state` if there is one.

    This solves x' = A(t) x where A is constant in each step, and `a` holds A times the step's
    length. The exponentials are made and used a slice at a time. Lazy on Dask arrays, as
    `ordered_product` is.

    Parameters
    ----------
    a : (..., t, n, n)
    state : (..., n), optional
        Its leading axes broadcast against those of `a`.
    cumulative
        Whether to give the result after each step, as (..., t, n, n) or (..., t, n).

    Returns
    -------
    (..., n, n), or given a state, (..., n)

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.propagate([[[0, 1], [0, 0]]] * 3, [0, 1], cumulative=True)
    array([[1., 1.],
           [2., 1.],
           [3., 1.]])
    """
    a = _sequences(a)
    if state is None:
        return _along_time(a, None, exponentiate=True, cumulative=bool(cumulative))
    state = as_operand(state, "state")
    pairs = zip(a.shape[-4::-1], state.shape[-2::-1], strict=False)
    if state.shape[-1:] != a.shape[-1:] or any(i != j and 1 not in (i, j) for i, j in pairs):
        raise ValueError(
            "state must have shape (..., n) and broadcast against a, which is (..., t, n, n), "
            f"but their shapes are {state.shape} and {a.shape}"
        )
    start = state[..., None, :, None]
    return _along_time(a, start, exponentiate=True, cumulative=bool(cumulative))[..., 0]


def _sequences(a: Any) -> Array:
    a = as_operand(a, "a")
    if a.ndim < 3 or a.shape[-2] != a.shape[-1]:
        raise ValueError(f"a must have shape (..., t, n, n), not {a.shape}")
    if a.ndim == 3 and (slab := current_slab.get()) and len(a) == slab.height:
        raise ValueError(
            "inside iterate, the time axis of this sequence looks like axis 0, which is cut; "
            "if it is not, give the sequence a leading axis"
        )
    return a


def _along_time(a: Array, start: Array | None, *, exponentiate: bool, cumulative: bool) -> Array:
    operands, (t, n, _) = [a] if start is None else [a, start], a.shape[-3:]
    k, flops = operands[-1].shape[-1], 2 * n**3 * (1 + NOMINAL_PRODUCTS * exponentiate)
    function = _running if cumulative else _total
    operation = "propagate" if exponentiate else "ordered_product"
    if not any(map(is_dask, operands)):
        result = t if cumulative else 1, n, k
        x = lazily_over_stack(
            function, operands, exponentiate, result=result, flops=t * flops, operation=operation
        )
        return x if cumulative else x[..., 0, :, :]

    executor, dtype = executor_of(*operands), common_dtype(*operands)
    shape = *np.broadcast_shapes(*(x.shape[:-3] for x in operands)), t, n, k
    operands = [with_axes(x, len(shape)) for x in operands]
    chunks = common_chunks(operands, shape, dtype, (-2, -1))
    a, *starts = (chunked_like(executor, x, chunks) for x in operands)
    *batch, times, _, _ = chunks

    def mapped(of_chunk: Any, sizes: Any, steps: float, *blocks: Array, first: bool) -> Array:
        """Each chunk of the result has come from about so many `steps` for each of its own."""
        return map_chunks(
            operation, OfBlocks(of_chunk, 3, dtype), blocks, (exponentiate and first,),
            chunks=tuple(sizes), dtype=dtype,
            flops_per_entry=flops_in(dtype, steps * flops * first / max(n * sizes[-1][0], 1)),
        )  # fmt: skip

    def sizes_of(steps: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        return *batch, steps, (n,), (k,)

    if len(times) > 1:  # Only one matrix of each chunk's sequences travels.
        ones = (1,) * len(times)
        a_chunks = *a.chunks[:-3], ones, (n,), (n,)
        totals = mapped(_total, a_chunks, t / len(times), a, first=True).rechunk({-3: -1})
        if not cumulative:
            return mapped(_total, sizes_of((1,)), 0, totals, *starts, first=False)[..., 0, :, :]
        entering = mapped(_entering, sizes_of((len(times),)), 0, totals, *starts, first=False)
        starts = [entering.rechunk({-3: ones})]
    if cumulative:
        return mapped(_running, sizes_of(times), 1, a, *starts, first=True)
    return mapped(_total, sizes_of((1,)), t, a, *starts, first=True)[..., 0, :, :]


def _identities(chunk: Chunk, a: Array) -> Array:
    xp, n = chunk.backend.xp, a.shape[-1]
    return xp.broadcast_to(xp.eye(n, dtype=a.dtype), (*a.shape[:-3], 1, n, n)).copy()


def _steps(a: Array, start: int | None, stop: int | None = None, step: int = 1) -> Array:
    return a[..., start:stop:step, :, :]


def _in_runs(a: Array, run: int) -> Array:
    """Return a view of the whole runs of so many steps, along a new axis."""
    runs = a.shape[-3] // run
    return _steps(a, 0, runs * run).reshape(*a.shape[:-3], runs, run, *a.shape[-2:])


def _pairs(backend: Backend, a: Array) -> Array:
    return backend.matmul_stack(_steps(a, 1, None, 2), _steps(a, 0, -1, 2))


@named("product")
def _total(chunk: Chunk, exponentiate: bool, a: Array, start: Array = None) -> Array:
    product = _product(chunk, exponentiate, a) if a.size else _identities(chunk, a)
    return product if start is None else chunk.backend.matmul_stack(product, start)


def _product(chunk: Chunk, exponentiate: bool, a: Array) -> Array:
    backend = chunk.backend
    axis = next((i for i, size in enumerate(a.shape[:-2]) if size > 1), None)
    if a.nbytes > _SLICE_BYTES and axis is not None:
        halves = backend.xp.split(a, [a.shape[axis] // 2], axis)
        first, second = (_product(chunk, exponentiate, half) for half in halves)
        if axis == a.ndim - 3:
            return backend.matmul_stack(second, first)
        return backend.xp.concatenate([first, second], axis)

    a, left_over = exponentials(chunk, a) if exponentiate else a, []
    if a.shape[-3] == 1:
        return a.copy()
    while a.shape[-3] > 1:
        run = min(a.shape[-3], _RUN)
        if left := a.shape[-3] % run:
            left_over.append(_chained(backend, _steps(a, -left)[..., None, :, :, :]))
        a = _chained(backend, _in_runs(a, run))
    for later in reversed(left_over):
        a = backend.matmul_stack(later, a)
    return a


def _chained(backend: Backend, runs: Array) -> Array:
    """Return the product of each short run of steps."""
    if backend.fused and backend.fused.takes_sequences(runs):
        return backend.fused.chain(runs)
    t = runs.shape[-3]
    if t == 1:
        return runs[..., 0, :, :].copy()
    products = _chained(backend, _pairs(backend, runs))
    return backend.matmul_stack(runs[..., -1, :, :], products) if t % 2 else products


@named("scan")
def _running(chunk: Chunk, exponentiate: bool, a: Array, start: Array = None) -> Array:
    t, n, _ = a.shape[-3:]
    out = chunk.backend.xp.empty(
        (*chunk.batch, t, n, n if start is None else start.shape[-1]), a.dtype
    )
    length = max(1, t * _SLICE_BYTES // max(a.nbytes, 1))
    for first in range(0, t if out.size else 0, length):
        these, results = _steps(a, first, first + length), _steps(out, first, first + length)
        scan(chunk.backend, exponentials(chunk, these) if exponentiate else these, start, results)
        start = _steps(results, -1)
    return out


def scan(
    backend: Backend, a: Array, start: Array | None, out: Array, sources: Array | None = None
) -> None:
    """Fill in ``out[i] = a[i] @ out[i-1] + sources[i]``, where `start` comes before ``out[0]``.

    The pairs' scan gives the odd steps, and each even step follows from the one before it.
    """
    if sources is None and backend.fused and backend.fused.takes_sequences(a):
        return _scan_by_runs(backend.xp, backend.fused, a, start, out)

    def advanced(before: Array, *these: Any) -> Array:
        after = backend.matmul_stack(_steps(a, *these), before)
        return after if sources is None else after + _steps(sources, *these)

    _steps(out, 0, 1)[...] = _steps(a, 0, 1) if start is None else advanced(start, 0, 1)
    if a.shape[-3] > 1:
        paired = None if sources is None else advanced(_steps(sources, 0, -1, 2), 1, None, 2)
        scan(backend, _pairs(backend, a), start, _steps(out, 1, None, 2), paired)
    if a.shape[-3] > 2:
        _steps(out, 2, None, 2)[...] = advanced(_steps(out, 1, -1, 2), 2, None, 2)


def _scan_by_runs(xp: Any, fused: FusedStacks, a: Array, start: Array | None, out: Array) -> None:
    """The scan of the runs' products gives what enters each run, and one kernel walks them all."""
    if start is None:
        _steps(out, 0, 1)[...] = start = _steps(a, 0, 1)
        a, out = _steps(a, 1), _steps(out, 1)
    runs, left = divmod(a.shape[-3], _RUN)
    if runs:
        entering = xp.empty((*out.shape[:-3], runs + 1, *out.shape[-2:]), out.dtype)
        _steps(entering, 0, 1)[...] = start
        _scan_by_runs(xp, fused, fused.chain(_in_runs(a, _RUN)), start, _steps(entering, 1))
        fused.advance(_in_runs(a, _RUN), _steps(entering, 0, -1), _in_runs(out, _RUN))
        start = _steps(entering, -1)
    if left:
        fused.advance(_steps(a, -left), start[..., 0, :, :], _steps(out, -left))


@named("scan")
def _entering(chunk: Chunk, exponentiate: bool, totals: Array, start: Array = None) -> Array:
    """Return what enters each of the chunks whose products are `totals`."""
    shifted = chunk.backend.xp.concatenate([_identities(chunk, totals), _steps(totals, 0, -1)], -3)
    return _running(chunk, exponentiate, shifted, start)
