"""What both backends' `modular.py` share: the primes, long integers as arrays, and FLINT.

An array of *limbs* holds each integer along its last axis, in two's complement, as 32-bit words
with the least significant first.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array

PRIME_BITS = 28
"""Each prime is above 2**28, and below 2**29 so that 32 products add up within 64 bits."""


def flint() -> Any:
    try:
        import flint
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "exact arithmetic needs python-flint; install multigpu with its exact extra, "
            'as in pip install ".[exact]"'
        ) from error
    return flint


def to_flint(a: Array) -> Any:
    return flint().fmpz_mat(*a.shape, a.ravel().tolist())


def from_flint(matrix: Any) -> Array:
    """Python integers, from a matrix of integers or of residues."""
    shape = matrix.nrows(), matrix.ncols()
    return np.fromiter(map(int, matrix.entries()), object, math.prod(shape)).reshape(shape)


def pivots_of(echelon: Any, rank: int) -> list[int]:
    """The columns in which the rows of FLINT's echelon form begin."""
    pivots: list[int] = []
    for column in range(echelon.ncols()):
        if len(pivots) < rank and echelon[len(pivots), column] != 0:
            pivots.append(column)
    return pivots


@cache
def _sieve() -> Array:
    """The 52,000 or so just below 2**29, downwards: over twice what the longest answer takes."""
    top, width = 2 ** (PRIME_BITS + 1), 2**20
    is_prime = np.ones(width, bool)  # of top - i
    for divisor in (2, *range(3, math.isqrt(top) + 1, 2)):
        is_prime[top % divisor :: divisor] = False
    return top - np.flatnonzero(is_prime)


def primes(start: int, count: int) -> list[int]:
    """Of one fixed list."""
    if start + count > len(_sieve()):
        raise ValueError(f"{start + count:,} primes are needed, and there are {len(_sieve()):,}")
    return _sieve()[start : start + count].tolist()


def remainder_terms(primes: list[int]) -> tuple[int, list[int], list[int]]:
    """For the Chinese remainder theorem: the product M, each M / p, and its inverse modulo p."""
    modulus = math.prod(primes)
    cofactors = [modulus // prime for prime in primes]
    return modulus, cofactors, [pow(c % p, -1, p) for c, p in zip(cofactors, primes, strict=True)]


def primes_for(bits: int) -> int:
    """How many have a product above 2**bits."""
    return -(-bits // PRIME_BITS)


def limbs_for(bits: int) -> int:
    """How many hold that many bits and a sign."""
    return bits // 32 + 1


def to_limbs(a: Array, count: int | None = None) -> Array:
    """From int64 or Python integers. By default there are as few limbs as hold them all."""
    count = count or limbs_for(max(int(a.max()), ~int(a.min())).bit_length())
    if count <= 2:
        data = a.astype(f"<i{4 * count}").tobytes()
    else:
        data = b"".join(x.to_bytes(4 * count, "little", signed=True) for x in a.ravel().tolist())
    return np.frombuffer(data, "<u4").reshape(*a.shape, count)


def from_limbs(limbs: Array) -> Array:
    *shape, count = limbs.shape
    strings = np.ascontiguousarray(limbs).view(f"V{4 * count}").ravel().tolist()
    integers = (int.from_bytes(string, "little", signed=True) for string in strings)
    return np.fromiter(integers, object, len(strings)).reshape(shape)
