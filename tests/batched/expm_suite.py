"""Hard matrices with their exponentials from mpmath, for the tests and the published comparison."""

from functools import cache
from typing import NamedTuple

import mpmath
import numpy as np
import scipy.linalg

from tests.support import eps, random, wide

ORDERS = (2, 4, 7)
NORMS = (1e-8, 1e-3, 0.5, 3, 20, 100, 1e3, 1e4)


def _rotated(t, seed):
    q = np.linalg.qr(random(t.shape, t.dtype, seed + 1))[0]
    return q @ t @ q.conj().T


def _stiff_generator(g, seed):
    rates = 10 ** np.random.default_rng(seed).uniform(-8, 0, g.shape) * (1 - np.eye(len(g)))
    return rates - np.diag(rates.sum(axis=1))


def _badly_scaled(g, seed):
    scale = 10 ** np.random.default_rng(seed).uniform(-4, 4, len(g))
    return g * scale[:, None] / scale


FAMILIES = {
    "general": lambda g, seed: g,
    "non-normal": lambda g, seed: _rotated(np.triu(g, 1) + np.diag(g.diagonal()) / 30, seed),
    "stiff generator": _stiff_generator,
    "skew-Hermitian": lambda g, seed: g - g.conj().T,
    "triangular": lambda g, seed: np.triu(g),
    "nilpotent": lambda g, seed: np.triu(g, 1),
    "badly scaled": _badly_scaled,
}


class Case(NamedTuple):
    a: np.ndarray
    exact: np.ndarray
    floor: float
    """The condition number, or 1 if that is less, times epsilon."""

    def error(self, result):
        with np.errstate(all="ignore"):
            error = np.linalg.norm(wide(result) - self.exact) / np.linalg.norm(self.exact)
        return error if np.isfinite(error) else np.inf


@cache
def cases(family, dtype):
    """Each is shifted to keep its exponential in range, and dropped if no digit of that counts."""
    dtype, found = np.dtype(dtype), []
    for seed, (n, norm) in enumerate((n, norm) for n in ORDERS for norm in NORMS):
        a = FAMILIES[family](random((n, n), np.result_type(dtype, float), seed), seed)
        a = a * (norm / np.abs(a).sum(axis=0).max())
        abscissa = np.linalg.eigvals(a).real.max()
        a = (a - abscissa * (abs(abscissa) > 10) * np.eye(n)).astype(dtype)
        exact, condition = _exponential_and_condition(wide(a))
        if (floor := max(condition, 1) * eps(dtype)) < 0.01:
            found.append(Case(a, exact if dtype.kind == "c" else exact.real, floor))
    return found


def _exponential_and_condition(a):
    norm = np.linalg.norm
    with mpmath.workdps(60):
        precise = mpmath.expm(mpmath.matrix(a.tolist()))
        exact, condition = np.array(precise.tolist(), complex), scipy.linalg.expm_cond(a)
        if not norm(scipy.linalg.expm(a) - exact) < 1e-6 * norm(exact):
            # SciPy's condition number is then as wrong. One direction gives a lower bound.
            nudge = 1e-40 * random(a.shape, a.dtype)
            change = (
                mpmath.expm(mpmath.matrix(a.tolist()) + mpmath.matrix(nudge.tolist())) - precise
            )
            condition = float(mpmath.mnorm(change, "f")) / norm(exact) * norm(a) / norm(nudge)
    return exact, condition
