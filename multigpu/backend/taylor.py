"""The matrix exponential of a stack in whole-array operations, on either backend.

The twin of ``cuda/kernels/expm.cuh``. A Taylor polynomial of A / 2^s is evaluated by
Paterson-Stockmeyer and squared s times, with s chosen for each matrix from the norm of A^4:
the norm of A itself over-scales non-normal matrices (Al-Mohy and Higham, SIAM J. Matrix Anal.
Appl. 31, 2009). A diagonal entry near 1 is carried as its distance from 1, so the slow modes of a
stiff or badly scaled matrix keep their digits through any number of squarings.
"""

from __future__ import annotations

from collections.abc import Callable
from math import factorial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, DType

Product = Callable[[Array, Array], Array]


class Polynomial(NamedTuple):
    degree: int
    radius: float
    """Within this norm, truncation is a backward error below the unit roundoff."""


def polynomial(dtype: DType) -> Polynomial:
    return Polynomial(16, 0.78) if np.finfo(dtype).bits == 64 else Polynomial(8, 0.58)


def expm(xp: ModuleType, product: Product, a: Array, *, slice_bytes: int) -> Array:
    """Exponentials of the stack `a`, a slice at a time so that the workspace is bounded."""
    out = xp.empty_like(a)
    count = max(1, slice_bytes // a[0].nbytes)
    with np.errstate(all="ignore"):
        for start in range(0, len(a), count):
            out[start : start + count] = _expm(xp, product, a[start : start + count])
    return out


def _expm(xp: ModuleType, product: Product, a: Array) -> Array:
    degree, radius = polynomial(a.dtype)
    powers, norm = _powers(xp, product, a)
    squarings = xp.zeros(len(a), dtype=np.int32)
    finite = overflowed = ~xp.isfinite(norm)
    if troubled := bool(overflowed.any()):
        # Shrink those matrices until their fourth powers have a norm, and set aside NaN and inf.
        largest = xp.abs(_parts(a)).max(axis=1)
        finite = xp.isfinite(largest)
        headroom = np.finfo(a.dtype).maxexp // 8 - 2 - a.shape[-1].bit_length()
        excess = xp.maximum(xp.frexp(xp.where(finite, largest, 0))[1] - headroom, 0)
        squarings += xp.where(overflowed, excess, 0)
        a = xp.where(finite[:, None, None], a * _halved(xp, squarings, a.dtype), 0)
        powers, norm = _powers(xp, product, a)

    halvings = xp.maximum(xp.frexp(norm**0.125 / radius)[1], 0)
    squarings += halvings
    scale = _halved(xp, halvings, a.dtype)
    x = [power * scale**k for k, power in enumerate(powers, start=1)]

    # F = exp(X) - I by Horner's rule in X^4
    f = x[3] * (1 / factorial(degree))
    for k in range(degree - 4, -1, -4):
        for j in (3, 2, 1):
            f += x[j - 1] * (1 / factorial(k + j))
        if k:
            _diagonal(f)[...] += 1 / factorial(k)
            f = product(f, x[3])

    f = _square(xp, product, f, squarings)
    return xp.where(finite[:, None, None], f, np.nan) if troubled else f


def _powers(xp: ModuleType, product: Product, a: Array) -> tuple[list[Array], Array]:
    """A to A^4, and the squared Frobenius norm of the last."""
    powers = [a]
    for _ in range(3):
        powers.append(product(powers[-1], a))
    return powers, xp.square(_parts(powers[3])).sum(axis=1)


def _square(xp: ModuleType, product: Product, f: Array, squarings: Array) -> Array:
    """Square each E = F + I its own number of times, holding it as F + diag(held)."""
    held = xp.ones(f.shape[:2], dtype=f.real.dtype)
    fewest, most = int(squarings.min()), int(squarings.max())
    for done in range(most):
        active = slice(None) if done < fewest else xp.flatnonzero(squarings > done)
        g, h = f[active], held[active]
        released = h * (xp.abs(_diagonal(g)) > 0.5)
        _diagonal(g)[...] += released
        h = h - released
        # E^2 - H = F E + H F, because H^2 = H
        e = g.copy()
        _diagonal(e)[...] += h
        e = product(g, e)
        e += h[:, :, None] * g
        f[active], held[active] = e, h
    _diagonal(f)[...] += held
    return f


def _halved(xp: ModuleType, times: Array, dtype: DType) -> Array:
    return xp.ldexp(xp.ones(len(times), np.finfo(dtype).dtype), -times)[:, None, None]


def _parts(a: Array) -> Array:
    """The real numbers that make up each matrix."""
    return a.reshape(len(a), -1).view(np.finfo(a.dtype).dtype)


def _diagonal(a: Array) -> Array:
    """A writable view of the diagonals of a C-contiguous stack."""
    return a.reshape(len(a), -1)[:, :: a.shape[-1] + 1]
