"""Batched matrix exponentials in whole-array operations: the twin of ``cuda/kernels/expm.cuh``."""

from __future__ import annotations

from functools import cache
from math import factorial

import numpy as np

from multigpu.backend import careful_expm, taylor
from multigpu.backend.cpu.process import keep_temporaries
from multigpu.backend.protocol import Array, DType

_SLICE_BYTES = 2**17
"""The powers of a slice stay in cache."""


def expm(a: Array) -> Array:
    keep_temporaries()
    out, unstable = np.empty_like(a), np.zeros(len(a), bool)
    count = max(1, _SLICE_BYTES // a[0].nbytes)
    with np.errstate(all="ignore"):
        for start in range(0, len(a), count):
            these = slice(start, start + count)
            out[these], unstable[these] = _expm(a[these])
    careful_expm.redo(np, expm, a, out, np.flatnonzero(unstable))
    return out


def _expm(a: Array) -> tuple[Array, Array]:
    """The exponentials, and which of them must be done again."""
    degree, radius = taylor.polynomial(a.dtype)
    powers, norm = _powers(a)
    squarings = np.zeros(len(a), dtype=np.int32)
    finite = overflowed = ~np.isfinite(norm)
    if troubled := bool(overflowed.any()):
        # Shrink those matrices until their fourth powers have a norm, and set aside NaN and inf.
        largest = np.abs(_parts(a)).max(axis=1)
        finite = np.isfinite(largest)
        squarings += overflowed * taylor.excess_exponent(largest, a.shape[-1])
        a = np.where(finite[:, None, None], a * _halved(squarings, a.dtype), 0)
        powers, norm = _powers(a)

    halvings = taylor.halvings_for(norm, radius)
    squarings += halvings
    for k, power in enumerate(powers, start=1):
        _parts(power)[...] *= _halved(k * halvings, a.dtype)[:, 0]

    # F = exp(X) - I by Horner's rule in X^4, whose coefficients are cubics in X
    terms = np.tensordot(_coefficients(degree, np.finfo(a.dtype).dtype), _parts(powers), 1)
    *lower, f = terms.view(a.dtype).reshape(-1, *a.shape)
    for k, term in reversed(list(enumerate(lower, start=1))):
        _diagonal(f)[...] += 1 / factorial(4 * k)
        f = f @ powers[3]
        f += term

    watched = squarings.max() >= taylor.WATCHED_SQUARINGS or np.abs(a).max() > taylor.WATCHED_ENTRY
    f, sizes = _square(f, squarings, watched)
    f = np.where(finite[:, None, None], f, np.nan) if troubled else f
    again = squarings > taylor.most_squarings(a.dtype)
    return f, again | taylor.is_unstable(sizes, a.shape[-1]) if watched else again


@cache
def _coefficients(degree: int, dtype: DType) -> Array:
    """Row q multiplies X to X^4, and gives the term of X^(4 q) without its constant."""
    table = np.array([1 / factorial(k) for k in range(1, degree + 1)], dtype).reshape(-1, 4)
    table[:-1, 3] = 0
    return table


def _powers(a: Array) -> tuple[Array, Array]:
    """A to A^4, and the squared Frobenius norm of the last."""
    powers = np.empty((4, *a.shape), a.dtype)
    powers[0] = a
    for k in range(3):
        np.matmul(powers[k], a, out=powers[k + 1])
    return powers, np.vecdot(_parts(powers[3]), _parts(powers[3]))


def _square(f: Array, squarings: Array, watched: bool) -> tuple[Array, Array]:
    """Square each E = F + I its own number of times, holding it as F + diag(held)."""
    held = np.ones(f.shape[:2], dtype=f.real.dtype)
    fewest, most = int(squarings.min()), int(squarings.max())
    sizes = np.full((most + 1, len(f)), np.nan)
    for done in range(most):
        active = slice(None) if done < fewest else np.flatnonzero(squarings > done)
        g, h = f[active], held[active]
        released = h * (np.abs(_diagonal(g)) > 0.5)
        _diagonal(g)[...] += released
        h = h - released
        # E^2 - H = F E + H F, because H^2 = H
        e = g.copy()
        _diagonal(e)[...] += h
        if watched:
            sizes[done, active] = _size(e)
        e = g @ e
        g *= h[:, :, None]
        g += e
        if done >= fewest:
            f[active] = g
        held[active] = h
    _diagonal(f)[...] += held
    if watched:
        sizes[squarings, np.arange(len(f))] = _size(f)
    return f, sizes


def _size(e: Array) -> Array:
    moduli = np.abs(e)
    return np.einsum("kij,kji->k", moduli, moduli)


def _halved(times: Array, dtype: DType) -> Array:
    return np.ldexp(np.ones(len(times), np.finfo(dtype).dtype), -times)[:, None, None]


def _parts(a: Array) -> Array:
    """The real numbers that make up each matrix."""
    return a.reshape(len(a), -1).view(np.finfo(a.dtype).dtype)


def _diagonal(a: Array) -> Array:
    """A writable view of the diagonals of a C-contiguous stack."""
    return a.reshape(len(a), -1)[:, :: a.shape[-1] + 1]
