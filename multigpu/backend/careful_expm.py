"""The exponential of the rare matrices whose squarings cancel or are too many: see `taylor`.

Single precision is done again in double. For double, each entry is kept as a sum of two, and
multiplied by slices whose products are exact (Ozaki and others, Numer. Algorithms 59, 2012).
Where even that leaves no digits, the result is NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import numpy as np

from multigpu.backend import taylor
from multigpu.backend.protocol import Array

Pair = tuple[Array, Array]
"""A value and its rounding error."""

_SLICE_ENTRIES = 2**21
_EPSILON = 2.0**-92
"""The relative error of a product of pairs, with a margin."""
_FURTHER_HALVINGS = 20
"""They make the polynomial's higher terms so small that one double holds them to that error."""


def redo(
    xp: ModuleType, fast: Callable[[Array], Array], a: Array, out: Array, chosen: Array
) -> None:
    """Replace the exponentials of the finite matrices a[chosen], which `fast` has made."""
    step, wide = max(1, _SLICE_ENTRIES // a[0].size), np.result_type(a.dtype, np.float64)
    with np.errstate(all="ignore"):
        for start in range(0, len(chosen), step):
            these = chosen[start : start + step]
            out[these] = _expm(xp, a[these]) if a.dtype == wide else fast(a[these].astype(wide))


def _expm(xp: ModuleType, a: Array) -> Array:
    n = a.shape[-1]
    eye = xp.eye(n)
    squarings = xp.maximum(xp.frexp(_largest(xp, a, (1, 2)))[1] + n.bit_length() + 2, 0)
    # Until then, errors in the polynomial are only a harmless perturbation of the matrix.
    squarings += _FURTHER_HALVINGS * (squarings > taylor.most_squarings(a.dtype))
    x, ones = a, xp.ones(squarings.shape)
    for part in (squarings // 2, squarings - squarings // 2):
        x = x * xp.ldexp(ones, -part)

    # F = exp(X) - I = X + X^2 / 2 + X^2 G, for a norm below 0.4
    g, zero = x / 14, xp.zeros_like(x)
    for k in range(13, 2, -1):
        g = (x + x @ g) / k
    high, low = (part / 2 for part in _times(xp, (x, zero), (x, zero)))
    pair, held = _plus(_two_sum(x, high), low + high @ g), xp.ones((len(a), n, 1))

    # As in the fast path, E = F + H and E^2 - H = F E + H F.
    drift = taylor.Drift(_EPSILON)
    for done in range(int(squarings.max())):
        released = held * (xp.abs(pair[0].diagonal(0, 1, 2)) > 0.5)[:, :, None]
        pair, held, active = _plus(pair, released * eye), held - released, squarings > done
        whole = _plus(pair, held * eye)
        drift.observe(whole[0].diagonal(0, 1, 2), held[:, :, 0], active[:, 0, 0])
        squared = _plus(_plus(_times(xp, pair, whole), held * pair[0]), held * pair[1])
        pair = xp.where(active, squared[0], pair[0]), xp.where(active, squared[1], pair[1])
    # The spectral radius is at least that of the mean eigenvalue, so anything smaller is wrong.
    e, least = _plus(pair, held * eye)[0], xp.exp(a.diagonal(0, 1, 2).real.mean(axis=1))
    lost = drift.lost | (4 * n * _largest(xp, e, (1, 2)).ravel() < least - np.finfo(float).tiny)
    return xp.where(lost[:, None, None], np.nan, e)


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
