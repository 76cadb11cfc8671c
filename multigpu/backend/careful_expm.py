"""The exponential of the rare matrices whose squarings cancel: see `taylor.is_unstable`.

Rounding errors in the Taylor polynomial of a matrix of small norm amount to a perturbation of that
matrix, so only the squarings need more precision. They keep each entry as a sum of two doubles,
and multiply by slices whose products are exact (Ozaki and others, Numer. Algorithms 59, 2012).
"""

from __future__ import annotations

from types import ModuleType

import numpy as np

from multigpu.backend.protocol import Array

Pair = tuple[Array, Array]
"""A value and its rounding error."""

_SLICE_ENTRIES = 2**21


def redo(xp: ModuleType, a: Array, out: Array, chosen: Array) -> None:
    """Replace the exponentials of the finite matrices a[chosen]."""
    step = max(1, _SLICE_ENTRIES // a[0].size)
    with np.errstate(all="ignore"):
        for start in range(0, len(chosen), step):
            these = chosen[start : start + step]
            out[these] = _expm(xp, a[these].astype(np.result_type(a.dtype, np.float64)))


def _expm(xp: ModuleType, a: Array) -> Array:
    n = a.shape[-1]
    eye = xp.eye(n)
    squarings = xp.maximum(xp.frexp(_largest(xp, a, (1, 2)))[1] + n.bit_length() + 2, 0)
    x = a * xp.ldexp(xp.ones(squarings.shape), -squarings)

    f = x / 14  # F = exp(X) - I, for a norm below 0.4
    for k in range(13, 0, -1):
        f = (x + x @ f) / k

    # As in the fast path, E = F + H and E^2 - H = F E + H F.
    pair, held = (f, xp.zeros_like(f)), xp.ones((len(a), n, 1))
    for done in range(int(squarings.max())):
        released = held * (xp.abs(pair[0].diagonal(0, 1, 2)) > 0.5)[:, :, None]
        pair, held = _plus(pair, released * eye), held - released
        product = _times(xp, pair, _plus(pair, held * eye))
        squared = _plus(_plus(product, held * pair[0]), held * pair[1])
        active = squarings > done
        pair = xp.where(active, squared[0], pair[0]), xp.where(active, squared[1], pair[1])
    return _plus(pair, held * eye)[0]


def _two_sum(x: Array, y: Array) -> Pair:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _plus(x: Pair, y: Array) -> Pair:
    total, error = _two_sum(x[0], y)
    return _two_sum(total, error + x[1])


def _times(xp: ModuleType, x: Pair, y: Pair) -> Pair:
    (x1, x2, x3), (y1, y2, y3) = _slices(xp, x, 2), _slices(xp, y, 1)
    exact = _plus(_two_sum(x1 @ y1, x1 @ y2), x2 @ y1)
    return _plus(exact, x1 @ y3 + x2 @ (y2 + y3) + x3 @ y[0])


def _slices(xp: ModuleType, x: Pair, axis: int) -> tuple[Array, Array, Array]:
    """Two slices so short that their dot products along `axis` are exact, and the remainder."""
    bits = (50 - x[0].shape[axis].bit_length()) // 2
    exponent = xp.frexp(_largest(xp, x[0], axis))[1]
    rest, slices = x[0], []
    for k in (1, 2):
        unit = xp.ldexp(xp.ones(exponent.shape), xp.maximum(exponent - k * bits, -1000))
        slices.append(xp.rint(rest * (1 / unit)) * unit)
        rest = rest - slices[-1]
    return slices[0], slices[1], rest + x[1]


def _largest(xp: ModuleType, a: Array, axis: int | tuple[int, int]) -> Array:
    return xp.maximum(xp.abs(a.real), xp.abs(a.imag)).max(axis=axis, keepdims=True)
