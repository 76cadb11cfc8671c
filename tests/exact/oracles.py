"""What python-flint says the answers are, by other routes than the product's."""

import math

import flint
import numpy as np


def fmpz_mat(a):
    return flint.fmpz_mat(*a.shape, [int(x) for x in a.ravel()])


def digits(m, n, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, (m, n))


def long_integers(m, n, bits, seed=0):
    rng = np.random.default_rng(seed)
    values = [int.from_bytes(rng.bytes(bits // 8), signed=True) for _ in range(m * n)]
    return np.array(values, object).reshape(m, n)


def canonical(a):
    """The vectors of lattice=False, as lists, from the echelon form over the rationals."""
    echelon, rank = flint.fmpq_mat(fmpz_mat(a)).rref()
    rows = {next(j for j, x in enumerate(row) if x != 0): row for row in echelon.tolist()[:rank]}
    vectors = []
    for free in sorted(set(range(a.shape[1])) - set(rows)):
        v = [-rows[j][free] if j in rows else flint.fmpq(int(j == free)) for j in range(a.shape[1])]
        scale = math.lcm(*(int(x.q) for x in v))
        vectors.append([int((x * scale).p) for x in v])
    return vectors


def hermite_kernel(a):
    """The Hermite basis of all integer solutions, from the Hermite form of [a.T | I]."""
    m, n = a.shape
    rows = fmpz_mat(np.hstack([a.T.astype(object), np.identity(n, object)])).hnf().tolist()
    return [row[m:] for row in rows if not any(row[:m])]


def hermite(basis):
    return fmpz_mat(basis.T).hnf().tolist()


def index(basis):
    """Of the columns' lattice, among all the integer vectors in their span."""
    h = fmpz_mat(basis).hnf()
    return math.prod(int(h[i, i]) for i in range(basis.shape[1]))


def check(a, solve):
    """Both of the answers of ``solve(lattice=...)``, which are returned."""
    rational, lattice = solve(lattice=False), solve(lattice=True)
    for basis in (rational, lattice):
        assert (type(basis), basis.dtype) == (np.ndarray, object)
        assert basis.shape == (a.shape[1], a.shape[1] - fmpz_mat(a).rank())
        assert all(type(x) is int for x in basis.flat)
        assert all(x[np.flatnonzero(x)[-1]] > 0 for x in basis.T)
    assert rational.T.tolist() == canonical(a)
    assert hermite(lattice) == hermite_kernel(a)
    return rational, lattice
