"""The modular kernels on small, ragged input, against their twins. Sized for compute-sanitizer."""

import math

import flint
import numpy as np
import pytest

from multigpu.backend import integers
from multigpu.backend.cpu import modular as twin
from multigpu.backend.integers import from_limbs, to_limbs
from multigpu.backend.select import backend_of, to_host
from tests.exact.oracles import digits, long_integers


@pytest.fixture
def call(here):
    """Calls this place's function on host arrays. Without a pool, the sanitizer knows bounds."""
    backend = backend_of(here.put(np.ones(1)))

    def call(name, *args):
        args = (here.put(x) if isinstance(x, np.ndarray) else x for x in args)
        return to_host(getattr(backend.modular(), name)(*args))

    if here.on_gpu:
        with here.xp.cuda.using_allocator(None):
            yield call
    else:
        yield call


def test_the_primes_are_distinct_primes_of_the_stated_size():
    primes = integers.primes(0, 30_000)
    assert len(set(primes)) == 30_000
    assert all(2**28 < p < 2**29 and flint.fmpz(p).is_prime() for p in primes)


@pytest.mark.parametrize("bits", [0, 31, 32, 63, 64, 95])
def test_limbs_hold_the_ends_of_their_range(bits):
    for value in (2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1):
        assert from_limbs(to_limbs(np.array([[value, 0]], object))).tolist() == [[value, 0]]


@pytest.mark.parametrize("shape", [(1, 2), (5, 6), (32, 64), (33, 34), (70, 110), (270, 273)])
def test_solve(call, shape):
    rows, _ = shape
    # Zeros put the pivots out of order, and the second prime loses the last one.
    a = digits(*shape) * (digits(*shape, seed=1) > 4)
    a[np.random.default_rng(0).permutation(rows), np.arange(rows)] = -1
    primes = integers.primes(0, 3)
    a[:, rows - 1] *= primes[1]
    vectors = call("solve", to_limbs(a.T), primes)
    assert (vectors == twin.solve(to_limbs(a.T), primes)).all()
    assert vectors.any(axis=(1, 2)).tolist() == [True, False, True]
    v, exact = vectors[0].astype(object), a.astype(object)
    assert not ((exact[:, :rows] @ v[:, :-1].T + exact[:, rows:] * v[:, -1]) % primes[0]).any()


@pytest.mark.parametrize("count", [1, 2, 9, 40])
def test_combine(call, count):
    primes = integers.primes(0, count)
    quarter = math.prod(primes) // 4
    values = long_integers(7, 41, 32 * count) % (2 * quarter) - quarter
    values[0, :5] = 0, 1, -1, quarter, -quarter
    residues = np.array([values % prime for prime in primes], np.uint32)
    assert (from_limbs(call("combine", residues, primes)) == values).all()


@pytest.mark.parametrize(("rows", "rank", "free"), [(1, 1, 1), (40, 33, 35), (260, 3, 2)])
def test_the_proof_sees_one_wrong_entry(call, monkeypatch, here, rows, rank, free):
    if here.on_gpu:
        monkeypatch.setattr("multigpu.backend.cuda.modular._PROOF_WORDS", 4000)
    b, x = long_integers(rows, rank, 40), long_integers(rank, free, 48, seed=1)
    system, vectors = np.hstack([b, b @ x]).T, np.c_[x.T, [-1] * free] * -(3**20)
    assert call("are_solutions", to_limbs(system), to_limbs(vectors))
    # An error that the first primes cannot see.
    for error in (1, math.prod(integers.primes(0, 5))):
        for wrong in (system, vectors):
            wrong[-1, -1] += error
            assert not call("are_solutions", to_limbs(system), to_limbs(vectors))
            wrong[-1, -1] -= error
