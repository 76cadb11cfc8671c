"""Integer linear systems modulo many primes at once. `cpu/modular.py` says what each call does."""

from __future__ import annotations

import math

import cupy
import numpy as np

from multigpu.backend import integers
from multigpu.backend.cuda import programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import Array

_TILE, _THREADS = 32, 256
_PROOF_WORDS = 2**27
"""A proof takes as many primes at once as have this many residues."""


def _launch(name: str, blocks: int, *arguments: object) -> None:
    kernel(programs.modular(), name)((blocks,), (_THREADS,), arguments)


def _for_each(name: str, count: int, *arguments: object) -> None:
    _launch(name, -(-count // _THREADS), *arguments)


def _words(values: object) -> Array:
    return cupy.asarray(np.ascontiguousarray(values, np.uint32))


def _residues(limbs: Array, primes: Array) -> Array:
    *shape, length = limbs.shape
    out = cupy.empty((len(primes), *shape), np.uint32)
    arguments = cupy.ascontiguousarray(limbs), math.prod(shape), length, primes, len(primes), out
    _for_each("take_residues", out.size, *arguments)
    return out


def solve(system: Array, primes: list[int]) -> Array:
    columns, rows, _ = system.shape
    count, moduli = len(primes), _words(primes)
    matrices, determinants = _residues(system, moduli), cupy.ones(count, np.uint32)
    orders, taken = (cupy.zeros((count, rows), np.int32) for _ in range(2))
    for first in range(0, rows, _TILE):
        panel = matrices, rows, columns, first, moduli, determinants, orders
        strips = -(-(columns - min(first + _TILE, rows)) // _TILE)
        _launch("eliminate_panel", count, *panel, taken)
        _launch("apply_panel", count * strips, *panel, strips)
    vectors = cupy.empty((count, columns - rows, rows + 1), np.uint32)
    eliminated = matrices, rows, columns, moduli, determinants, orders
    _for_each("gather_solutions", vectors.size, *eliminated, vectors.size, vectors)
    return vectors


def combine(residues: Array, primes: list[int]) -> Array:
    modulus, cofactors, weights = integers.remainder_terms(primes)
    length = integers.limbs_for(modulus.bit_length())
    table = integers.to_limbs(np.array([*cofactors, -modulus], object), length).T
    count = math.prod(residues.shape[1:])
    limbs = cupy.empty((*residues.shape[1:], length), np.uint32)
    terms = _words(primes), _words(weights), len(primes), _words(table), length
    _for_each("combine_residues", count, residues.copy(order="C"), count, *terms, limbs)
    return limbs


def are_solutions(system: Array, vectors: Array) -> bool:
    """An integer of l limbs is at most 2**(32 l - 1) in size, which bounds each sum of products.

    A sum that is 0 modulo primes whose product is above that bound is 0.
    """
    (columns, rows, length), (free, terms, vector_length) = system.shape, vectors.shape
    bits = terms.bit_length() + (32 * length - 1) + (32 * vector_length - 1)
    primes = integers.primes(0, integers.primes_for(bits))
    step = max(1, _PROOF_WORDS // (columns * rows + free * terms))
    flag, strips = cupy.zeros(1, np.int32), -(-free // _TILE)
    for start in range(0, len(primes), step):
        moduli = _words(primes[start : start + step])
        matrices, values = _residues(system, moduli), _residues(vectors, moduli)
        arguments = matrices, rows, terms - 1, free, moduli, values, strips, flag
        _launch("check_solutions", len(moduli) * strips, *arguments)
    return not flag.get()[0]
