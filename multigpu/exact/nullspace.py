"""The integer solutions of A x = 0."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.integers import flint
from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.exact.echelon import by_flint
from multigpu.exact.entries import read
from multigpu.exact.lattice import saturated
from multigpu.exact.multimodular import by_primes
from multigpu.exact.sizes import check_growth
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def integer_nullspace(a: Any, *, lattice: bool = True) -> Array:
    """A basis of the integer solutions of ``a @ x == 0``, exactly.

    Parameters
    ----------
    a : (m, n)
        Integers of any length, or floats that hold whole numbers; dense or sparse.
    lattice
        With True, every integer solution is an integer combination of the columns, which are
        LLL-reduced unless that would be slow. With False they only span the rational solutions:
        there is one for each free variable of the reduced row echelon form, in order, divided by
        its gcd, with that variable positive.

    Returns
    -------
    (n, n - rank)
        Python integers in a NumPy object array, the same wherever `a` is.

    Raises
    ------
    ValueError
        Naming an entry that is not a whole number; or at once, if `a` has over 4096 columns or
        2**24 entries, or its answer could need over 2**18 bits an integer or 4 GiB in all.

    Examples
    --------
    The hydrogen and the oxygen in x H2 + y O2 -> z H2O:

    >>> import multigpu as mg
    >>> mg.integer_nullspace([[2, 0, -2], [0, 2, -1]]).T
    array([[2, 1, 2]], dtype=object)
    """
    if not isinstance(lattice, bool | np.bool_):
        raise ValueError(f"lattice must be True or False, not {lattice!r}")
    flint()
    return basis_at(*read(a), lattice=lattice)


def basis_at(a: Array, executor: Executor, *, lattice: bool) -> Array:
    if not a.any():
        return np.identity(a.shape[1], object)
    check_growth(a)
    solutions = (by_flint(a) if executor.backend is CPU else by_primes(a, executor)).primitive()
    return saturated(solutions) if lattice and len(solutions.free) else solutions.columns()
