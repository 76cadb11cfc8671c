"""The SVD of a square matrix from its polar decomposition A = W H, and H = V S V^H."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.butterfly import Butterfly
from multigpu.dense.combination import Term, combine
from multigpu.dense.eigh import diagonalize
from multigpu.dense.householder import Reflections
from multigpu.dense.measures import in_range, measure, read
from multigpu.dense.polar import rounding_error, unitary_factor
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.errors import not_converged
from multigpu.runtime.data.arrays import to_numpy

_ATTEMPTS = 3


def by_polar(on: Setting, given: Array, *, vectors: bool) -> tuple[Array, Array, Array]:
    """(u, s, vh), with s on the host."""
    a, scale, sizes = in_range(on, read(on, given))
    n, norm = len(a), sizes.frobenius
    if not norm:
        u, vh = (combine(on, a.shape, diagonal=1) if vectors else None for _ in range(2))
        return u, np.zeros(n), vh

    tolerance = rounding_error(on, a, norm)
    for attempt in range(_ATTEMPTS):
        w = _unitary_factor(on, a, norm, attempt)
        h = product(on, w, a, ("C", "N"))
        h = combine(on, a.shape, Term(h, 0.5), Term(h, 0.5, trans="C"))
        residual = measure(on, combine(on, a.shape, Term(a), Term(product(on, w, h), -1)))
        if residual.frobenius <= tolerance:
            break
    else:
        raise not_converged("the polar decomposition")

    values, *rotation = diagonalize(on, combine(on, a.shape, Term(h, -1)), vectors=vectors)
    s = np.maximum(-to_numpy(values).astype(np.float64), 0) / scale + 0.0
    if not vectors:
        return None, s, None
    del a, h
    # W falls short of unitary where A is singular. Those columns come last, so QR mends them alone.
    with closing(Reflections(on, product(on, w, rotation[0]))) as factor:
        signs = np.where(factor.diagonal().real < 0, -1.0, 1.0)
        u = combine(on, w.shape, Term(factor.q(), signs))
    return u, s, combine(on, w.shape, Term(rotation[0], trans="C"))


def _unitary_factor(on: Setting, a: Array, bound: float, attempt: int) -> Array:
    """QR without pivoting can spoil it for a badly scaled matrix, so later attempts mix that."""
    if not attempt:
        return unitary_factor(on, a, bound)
    mixing = Butterfly(len(a), levels=len(a).bit_length(), seed=attempt)
    return mixing.around(on, unitary_factor(on, mixing.around(on, a), bound), undo=True)
