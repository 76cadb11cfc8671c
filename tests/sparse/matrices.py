"""Sparse matrices to test with, and the ways to hand them over."""

from functools import reduce

import numpy as np
import scipy.io
import scipy.sparse

import multigpu as mg
from tests.support import eps, random, wide


def scattered(shape, dtype=np.float64, seed=0, density=0.15):
    """With an empty row, an empty column and a full row."""
    keep = np.random.default_rng(seed).random(shape) < density
    keep[shape[0] // 3], keep[shape[0] // 2], keep[:, shape[1] // 2] = True, False, False
    return scipy.sparse.csr_array(random(shape, dtype, seed) * keep)


def dominant(n, dtype=np.float64, *, hermitian=False):
    a = scattered((n, n), dtype, density=4 / n)
    a = a + a.conj().T if hermitian else a
    return (a + scipy.sparse.diags_array(abs(a).sum(axis=1) + 1)).tocsr().astype(dtype)


def poisson(side, dimensions=2):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    a = line
    for _ in range(dimensions - 1):
        a = scipy.sparse.kronsum(a, line)
    return scipy.sparse.csr_array(a)


def arrow(n, hubs=(0,)):
    """Positive definite, and diagonal but for the rows and columns `hubs`, which are full."""
    places = np.repeat(hubs, n), np.tile(np.arange(n), len(hubs))
    rows = scipy.sparse.csr_array((np.cos(np.arange(len(hubs) * n)), places), shape=(n, n))
    a = rows + rows.T
    return (a + scipy.sparse.diags_array(2 * abs(a).sum(axis=1) + 1)).tocsr()


def read(path):
    return scipy.sparse.csr_array(scipy.io.mmread(path, spmatrix=False))


def given(place, m, blocksize=None):
    """In this process as the library's own matrix, and elsewhere as ours."""
    if place.name == "numpy":
        return m.tobsr(blocksize) if blocksize else m
    if place.on_gpu and not place.cluster:
        from cupyx.scipy.sparse import csr_matrix

        m = csr_matrix(scipy.sparse.csr_matrix(m))
    return m if place.name == "cupy" else mg.sparse.asarray(m, blocksize=blocksize)


def ours(place, m, blocksize=None):
    return mg.sparse.asarray(given(place, m, blocksize), blocksize=blocksize)


def on_host(m):
    if isinstance(m, mg.sparse.SparseArray):
        return m.to_scipy()
    return m if scipy.sparse.issparse(m) else scipy.sparse.csr_array(m.get())


def is_same(m, expected):
    """In its pattern, which must be in order, and to rounding in its values."""
    m, expected = on_host(m).tocsr(), scipy.sparse.csr_array(expected, copy=True)
    expected.sum_duplicates()
    assert (m.shape, m.dtype) == (expected.shape, expected.dtype)
    assert m.indptr.tolist() == expected.indptr.tolist()
    assert m.indices.tolist() == expected.indices.tolist()
    return is_close(m.data, expected.data)


def is_close(x, expected, epsilons=30):
    x, expected = mg.to_numpy(x), np.asarray(expected)
    assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
    limit = epsilons * eps(x.dtype) * abs(expected).max(initial=0)
    return abs(wide(x) - expected).max(initial=0) <= limit


def residual(a, x, b):
    return np.linalg.norm(wide(b) - a @ wide(x)) / np.linalg.norm(wide(b))


def block_diagonal(m, a):
    """What `a` has within the diagonal blocks of `m`'s workers."""
    heights = getattr(m, "chunks", [a.shape[:1]])[0]
    owner, a = np.repeat(range(len(heights)), heights), a.tocoo()
    keep = owner[a.row] == owner[a.col]
    return scipy.sparse.csr_array((a.data[keep], (a.row[keep], a.col[keep])), shape=a.shape)


def diffusion(coefficients):
    """By finite volumes, with a coefficient for each cell and the value zero outside."""
    padded, a = np.pad(coefficients, 1, "edge"), 0
    for axis, n in enumerate(coefficients.shape):
        factors = [scipy.sparse.eye_array(m) for m in coefficients.shape]
        factors[axis] = scipy.sparse.diags_array([1.0, -1], offsets=[0, -1], shape=(n + 1, n))
        gradient, inner = reduce(scipy.sparse.kron, factors), [slice(1, -1)] * padded.ndim
        sides = [padded[(*inner[:axis], x, *inner[axis + 1 :])] for x in np.s_[:-1, 1:]]
        faces = scipy.sparse.diags_array((2 / (1 / sides[0] + 1 / sides[1])).ravel())
        a = a + gradient.T @ faces @ gradient
    return scipy.sparse.csr_array(a)


def phased(a, dtype):
    """Return a Hermitian matrix in this dtype, and the diagonal that made it complex, if it is."""
    phases = (
        np.exp(1j * np.arange(a.shape[0])) if np.dtype(dtype).kind == "c" else np.ones(a.shape[0])
    )
    d = scipy.sparse.diags_array(phases)
    return (d @ a @ d.conj()).tocsr().astype(dtype), phases.astype(dtype)


def reachable(dtype):
    return 1e-8 if np.dtype(dtype).char in "dD" else 1e-4
