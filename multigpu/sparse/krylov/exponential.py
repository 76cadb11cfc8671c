"""The action of a matrix exponential, by truncated Taylor series in steps.

Al-Mohy and Higham, "Computing the action of the matrix exponential", SIAM J. Sci. Comput., 2011.
"""

from __future__ import annotations

import cmath
import math
from numbers import Complex
from typing import Any

import numpy as np

from multigpu.backend.exponents import shift_in_place
from multigpu.backend.protocol import Array
from multigpu.backend.reducing import nearby
from multigpu.backend.select import to_host
from multigpu.backend.sparse_protocol import Csr, Ratio
from multigpu.errors import overflow
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.execution.plan import Plan
from multigpu.sparse.krylov import looping
from multigpu.sparse.krylov.space import ONE, Space
from multigpu.sparse.matrix import csr, moving
from multigpu.sparse.matrix.array import square
from multigpu.sparse.matrix.block import Block, check_finite
from multigpu.sparse.matrix.placing import executor_for, one_block_each, placed
from multigpu.sparse.matrix.shapes import sides

_RADII = dict(
    zip(
        range(5, 60, 5),
        (2.4e-3, 0.144, 0.641, 1.44, 2.42, 3.53, 4.7, 5.9, 7.2, 8.5, 9.8),
        strict=True,
    )
)
"""For each degree, the largest norm at which the series has a backward error within 2^-53."""
_SINGLE_DEGREE = 25
"""The highest degree in single precision, where longer steps lose too much to cancellation."""
_POWERS, _WORTH_POWERS = 8, 30
_GROWTH, _SPANNING_STEPS = 30, 64
"""A step may scale by e^30, which fits any dtype, and 64 such steps span the widest range."""
_MOST_PRODUCTS = 10**8
_TERMS_BETWEEN_LOOKS = 4


def expm_multiply(A: Any, b: Any, *, t: complex = 1.0) -> Array:
    """Compute ``expm(t * A) @ b`` without forming the exponential.

    It takes about 5.6 products with A for each unit of the norm of t A.

    Parameters
    ----------
    A : sparse (n, n)
    b : (n,) or (n, k)
    t
        A real or complex number.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the result overflows, or would take more than 10^8 products.

    Examples
    --------
    >>> import multigpu as mg, scipy.sparse
    >>> mg.sparse.expm_multiply(scipy.sparse.csr_array([[0, 1], [0, 0]]), [1, 1], t=2)
    array([3., 1.])
    """
    matrix = square(A, "A")
    b = sides(matrix.shape, b, "b")
    if not isinstance(t, Complex) or not cmath.isfinite(t):
        raise ValueError(f"t must be one finite number, not {t!r}")
    time = complex(t) if np.iscomplexobj(t) else complex(t).real
    executor, dtype = executor_for(matrix, b), common_dtype(matrix, b, time)

    def build(plan: Plan) -> Array:
        a = one_block_each(plan, placed(plan, executor, matrix))
        rows = moving.deal(plan, b, a.edges, a.homes(plan))
        return looping.run(plan, executor, a, _propagate, [rows], time, b.shape, dtype)[0]

    return executor.run("expm_multiply", build)


def _propagate(space: Space, block: Block, rows: moving.Rows, t: complex) -> tuple[Array, None]:
    total = moving.side_by_side(space.backend, rows, space.dtype).copy(order="C")
    check_finite("b", total, block.rows.start)
    if not total.size:
        return total, None
    # Only the product t A need be in range, and the size of b is carried apart.
    half = (shift := space.normalize_matrix()) // 2
    t = t * 2.0**-half * 2.0 ** (half - shift)
    mean, shifted = _without_mean(space, block)
    degree, steps = _degree_and_steps(space, shifted, abs(t))
    steps = max(steps, math.ceil(min(abs((t * mean).real) / _GROWTH, _SPANNING_STEPS)))
    space.use(shifted)
    term, following = space.vector(total.shape[1:]), space.vector(total.shape[1:])
    factor, unit = Ratio(np.exp(t * mean / steps).item()), np.finfo(space.dtype).eps / 2
    shifts = space.normalize(total)
    for _ in range(steps):
        # total = e^(t mean / steps) sum over j of (t B / steps)^j total / j!
        space.combine((ONE, total), out=term)
        for j in range(1, degree + 1):
            space.multiply(term, out=following)
            space.combine((Ratio(t / steps / j), following), out=following)
            space.combine((ONE, total), (ONE, following), out=total)
            term, following = following, term
            if j % _TERMS_BETWEEN_LOOKS == 0:
                last, before, whole = space.largest(term, following, total)
                if (last + before <= unit * whole).all():
                    break
        space.combine((factor, total), out=total)
        if space.vectors.read()[1]:
            raise overflow("expm(t A) b", space.dtype)
        shifts = shifts + space.normalize(total)
        space.report()
    shift_in_place(space.backend.xp, total, -shifts)
    if not np.isfinite(space.largest(total)).all():
        raise overflow("expm(t A) b", space.dtype)
    return total, None


def _without_mean(space: Space, block: Block) -> tuple[complex, Csr]:
    """Split A into mean I + B, where B has zero trace, and so tends to have a smaller norm."""
    xp, a = space.backend.xp, csr.unblocked(space.matrix)
    indptr, indices, data = nearby(a.indptr, a.indices, a.data)
    diagonal = csr.diagonal(Csr(indptr, indices - block.below, data, a.width))
    share = diagonal.astype(np.result_type(a.dtype, np.float64)) / block.width
    mean = space.communicator.allreduce(to_host(share.sum(keepdims=True))).astype(a.dtype).item()
    eye = csr.identity(xp, a.height, -mean, a.dtype)
    return mean, space.backend.sparse.add(
        a, Csr(eye.indptr, eye.indices + block.below, eye.data, a.width)
    )


def _degree_and_steps(space: Space, a: Csr, t: float) -> tuple[int, int]:
    """Return the cheapest degree and number of steps that are accurate enough.

    The infinity norm of |A|^p bounds that of A^p, and p products give it exactly.
    """
    space.use(a._replace(data=abs(a.data)))
    x, y, logs = space.vector(), space.vector(), [0.0]
    x.fill(1)
    roots = [math.nan]  # roots[p] bounds |A^p|^(1/p) t.
    for p in range(1, _POWERS + 2):
        space.multiply(x, out=y)
        (size,) = space.largest(y)
        logs.append(logs[-1] + np.log(size))
        roots.append(float(np.exp(logs[-1] / p)) * t)
        if p == 1 and roots[1] <= _WORTH_POWERS:
            break
        x[:] = y / float(size or 1)

    choices = []
    for degree, radius in _RADII.items():
        if degree <= _SINGLE_DEGREE or space.dtype.char in "dD":
            valid = (p for p in range(2, len(roots) - 1) if p * (p - 1) <= degree + 1)
            norm = min([roots[1], *(max(roots[p : p + 2]) for p in valid)])
            steps = max(1.0, np.ceil(norm / radius))
            choices.append((degree * steps, degree, steps))
    products, degree, steps = min(choices)
    if not products <= _MOST_PRODUCTS:
        raise np.linalg.LinAlgError(
            f"t A has a norm of {roots[1]:.1e}, which would take {products:.1e} products; "
            "use a smaller t, or an implicit method with mg.sparse.solve"
        )
    return degree, int(steps)
