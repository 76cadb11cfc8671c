"""The method of the matrix exponential, on either backend.

A Taylor polynomial of A / 2^s is evaluated by Paterson-Stockmeyer and squared s times, with s
chosen for each matrix from the norm of A^4: the norm of A itself over-scales non-normal matrices
(Al-Mohy and Higham, SIAM J. Matrix Anal. Appl. 31, 2009). A diagonal entry near 1 is carried as
its distance from 1, so the slow modes of a stiff or badly scaled matrix keep their digits through
any number of squarings, and no balancing is needed.

Squaring is unstable for a dense matrix that is far from normal, where E^2 is much smaller than
|E|^2. So the squarings of a large matrix are watched, and one that cancels is done again. So is one
with very many squarings, since each doubles the error in a mode that does not decay.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, DType

WATCHED_ENTRY, WATCHED_SQUARINGS = 4, 5
"""A matrix with smaller entries and fewer squarings cannot cancel enough to matter."""
MOST_CANCELLATION = 30
_LOWER_DEGREES = ((8, 0.049), (12, 0.29))
"""With their radii in double precision."""


class Polynomial(NamedTuple):
    degree: int
    radius: float
    """Within this norm, truncation is a backward error below the unit roundoff."""


def polynomial(dtype: DType) -> Polynomial:
    return Polynomial(16, 0.78) if np.finfo(dtype).bits == 64 else Polynomial(8, 0.58)


def least_degree(norm8: float, dtype: DType) -> int:
    """Return the degree that is enough, from the squared Frobenius norm of A^4."""
    lower = (degree for degree, radius in _LOWER_DEGREES if norm8 < radius**8)
    return min([polynomial(dtype).degree, *lower])


def most_squarings(dtype: DType) -> int:
    """Return how many squarings leave two digits of a mode that lasts through them all."""
    return int(np.finfo(dtype).nmant) - 7


class Drift:
    """Notices when the squarings have doubled a rounding error until two digits are left.

    A diagonal entry gets its error once it is released from 1, and passes it on in proportion to
    its size. Arrays are on any device, with the diagonal along their last axis.
    """

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._errors: Array = 0.0
        self.lost: Array = False

    def observe(self, diagonal: Array, held: Array, active: Array = True) -> None:
        """Call this before each squaring of the `active` matrices."""
        self._errors = (2 * self._errors + self._epsilon * (1 - held)).clip(max=1)
        sizes = abs(diagonal)
        passed_on = (self._errors * sizes).sum(axis=-1)
        self.lost = self.lost | (active & (passed_on > 2**-7 * sizes.sum(axis=-1).clip(min=1)))


def halvings_for(norm8: Array, radius: float) -> Array:
    """s, from the squared Frobenius norm of A^4."""
    return np.maximum(np.frexp(norm8**0.125 / radius)[1], 0)


def excess_exponent(largest: Array, n: int) -> Array:
    """How often to halve a matrix with this largest entry, for that norm not to overflow."""
    headroom = np.finfo(largest.dtype).maxexp // 8 - 2 - n.bit_length()
    return np.maximum(np.frexp(np.where(np.isfinite(largest), largest, 0))[1] - headroom, 0)


def is_unstable(sizes: Array, n: int) -> Array:
    """From sizes[k, i], the sum of |E[r, c] E[c, r]| after k squarings of matrix i, or NaN.

    That stands for the squared norm of E once balanced, so triangular and badly scaled matrices,
    which square stably, pass. A normal matrix loses at most a factor n of it in a squaring.
    """
    sizes = sizes.astype(np.float64)
    with np.errstate(all="ignore"):
        losses = np.concatenate([sizes[:1], sizes[:-1] * (sizes[:-1] / sizes[1:])]) / (4 * n)
        losses = np.where(np.isfinite(losses), np.maximum(losses, 1), 1)
        return losses.prod(axis=0) > MOST_CANCELLATION**2
