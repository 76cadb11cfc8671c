"""Splitting a Hermitian matrix into two with the eigenvalues below and above a shift (Nakatsukasa
and Higham, SIAM J. Sci. Comput. 35, 2013).

The unitary polar factor of A - shift is its sign, which gives the projector on either side's
invariant subspace. A split is accepted only if the block that it drops is rounding error.
"""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.dense.combination import Term, combine, part_of
from multigpu.dense.householder import Reflections
from multigpu.dense.measures import Sizes, measure
from multigpu.dense.polar import unitary_factor
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.errors import not_converged
from multigpu.runtime.data.regions import Region

_SHIFTS = 6


class Half(NamedTuple):
    """basis^H (A - shift) basis"""

    matrix: Array
    shift: float
    basis: Array


def bisect(on: Setting, a: Array, diagonal: Array, rest: Sizes, tolerance: float) -> list[Half]:
    """The lower half and the upper. `rest` measures `a` without its `diagonal`."""
    rng = np.random.default_rng(len(a))
    spread = np.sqrt(diagonal.var() + rest.squares.mean())  # the eigenvalues' standard deviation
    for attempt in range(_SHIFTS):
        # The median halves most spectra; the mean is inside any. Either may be an eigenvalue, whose
        # sign would not converge, so step aside.
        centre = diagonal.mean() if attempt else np.median(diagonal)
        shift = float(centre + spread * rng.uniform(-0.01, 0.01) * (1 + attempt) / len(a) ** 0.5)
        distances = abs(diagonal - shift)
        bound = min(np.sqrt((rest.squares + distances**2).sum()), (rest.sums + distances).max())
        shifted = combine(on, a.shape, Term(a), diagonal=-shift)
        if halves := _split(on, shifted, float(bound), tolerance, attempt):
            return [Half(matrix, shift, basis) for matrix, basis in halves]
    raise not_converged("the division of the spectrum")


def _split(
    on: Setting, a: Array, bound: float, tolerance: float, seed: int
) -> list[tuple[Array, Array]]:
    n, sign = len(a), unitary_factor(on, a, bound)
    above = round((n + float(measure(on, sign).diagonal.real.sum(dtype=np.float64))) / 2)
    if not 0 < above < n:
        return []
    # Two steps of subspace iteration find the smaller subspace, and reflections its complement.
    k, side = (above, 1) if 2 * above < n else (n - above, -1)
    projector = combine(
        on, a.shape, Term(sign, side / 4), Term(sign, side / 4, trans="C"), diagonal=0.5
    )
    del sign
    q = combine(on, (n, k), then=partial(_fill_randomly, seed))
    for columns in (k, n):
        with closing(Reflections(on, product(on, projector, q))) as factor:
            q = factor.q(columns)
    del projector

    b = product(on, q, product(on, a, q), ("C", "N"))
    first, second = slice(0, k), slice(k, n)
    if not measure(on, part_of(on, b, second, first)).frobenius <= tolerance:
        return []
    return [
        (_hermitian_part(on, b, own), part_of(on, q, slice(n), own))
        for own in (second, first)[::side]
    ]


def _hermitian_part(on: Setting, b: Array, span: slice) -> Array:
    size, at = span.stop - span.start, (-span.start, -span.start)
    return combine(on, (size, size), Term(b, 0.5, at), Term(b, 0.5, at, "C"))


def _fill_randomly(seed: int, backend: Backend, region: Region, out: Array) -> None:
    rng = backend.xp.random.default_rng(seed * 2**32 + region[1].start)
    out.T[...] = rng.standard_normal(out.shape[::-1])
