"""Operands times powers of two give the answer times a power of two, unless that overflows."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from tests.conftest import on_threads
from tests.support import eps, relative_error, wide

N = 6


def integers(shape, dtype, seed=0):
    """Small integers stay exact among the subnormal numbers."""
    x = np.random.default_rng(seed).integers(-3, 4, (2, *shape))
    return (x[0] + 1j * x[1] if dtype.kind == "c" else x[0]).astype(dtype)


def operands(kind, dtype):
    """Return a matrix of modest condition, whose entries are below 32, and a right-hand side."""
    g, diagonal = integers((N, N), dtype), np.diag(np.arange(20, 20 + N))
    a = {
        "general": np.roll(g + diagonal, 1, axis=0),
        "definite": g + g.conj().T + diagonal,
        "indefinite": g + g.conj().T + diagonal * (-1) ** np.arange(N),
        "tall": (g + diagonal)[:, :-2],
    }[kind]
    return a.astype(dtype), integers((N, 1), dtype, seed=1) * 4 + 1


class Routine(NamedTuple):
    """Each result scales as a to one of `powers`, times b to the other."""

    kind: str
    call: Callable
    powers: list[tuple[float, float]]
    places: tuple[str, ...] = ("whole", "grid", "stack")
    iterates: bool = False
    """Whether it checks its residual, and so also refuses a solution that underflows."""


def kept(cls, method, *, uses_b=True):
    def call(a, b):
        with cls(a) as factor:
            return getattr(factor, method)(*[b] * uses_b)

    return call


def moduli(function, *which):
    """Signs and phases are free."""
    return lambda a, b: tuple(abs(mg.to_numpy(function(a)[i])) for i in which)


def bands(function, reach, **options):
    def call(a, b):
        diagonals = [np.resize(mg.to_numpy(a).diagonal(k), N) for k in range(-reach, reach + 1)]
        return function(*diagonals, b[:, 0], **options)

    return call


def blocks(a, b):
    m = N // 2
    return mg.solve_block_tridiagonal(
        a[m:, :m], a.reshape(2, m, 2, m)[[0, 1], :, [0, 1]], a[:m, m:], b.reshape(2, m)
    )


def krylov(method, preconditioner=None):
    def call(a, b):
        A = mg.sparse.asarray(scipy.sparse.csr_array(mg.to_numpy(a)))
        M, rtol = preconditioner and preconditioner(A), 8 * eps(a.dtype)
        return mg.sparse.solve(A, b, method=method, preconditioner=M, rtol=rtol).x

    return call


def substitution(a, b):
    return mg.sparse.TriangularSolver(scipy.sparse.tril(mg.to_numpy(a)), lower=True).solve(b)


def propagation(a, b):
    """The time undoes the matrix's scale, in two parts if one number cannot."""
    largest = float(abs(mg.to_numpy(a).real).max())
    if (t := 2.0 ** min(-math.frexp(largest)[1], 1023)) * largest < 0.5:
        a = a * 2.0 ** (-math.frexp(largest)[1] - 1023)
    return mg.sparse.expm_multiply(scipy.sparse.csr_array(mg.to_numpy(a)), b, t=t)


def derivative(a, b):
    return mg.expm_frechet(operands("general", a.dtype)[0] / 32, a)[1]


SOLUTION, INVERSE, SAME, LINEAR = (-1, 1), (-1, 0), (0, 0), (1, 0)
WHOLE, ALONE, BANDS = ("whole",), ("whole", "grid"), ("whole", "pieces")
UNCUT_BANDS = ("blocks",)
ROUTINES = {
    "solve": Routine("general", mg.solve, [SOLUTION]),
    "solve pos": Routine("definite", partial(mg.solve, assume_a="pos"), [SOLUTION]),
    "solve her": Routine("indefinite", partial(mg.solve, assume_a="her"), [SOLUTION]),
    "solve mixed": Routine("general", partial(mg.solve, precision="mixed"), [SOLUTION], ALONE),
    "solve_triangular": Routine("definite", partial(mg.solve_triangular, trans="C"), [SOLUTION]),
    "unit triangle": Routine(
        "definite",
        lambda a, b: mg.solve_triangular(np.ones(a.shape, a.dtype), b, unit_diagonal=True),
        [(0, 1)],
    ),
    "inv": Routine("general", lambda a, b: mg.inv(a), [INVERSE]),
    "lu": Routine("general", lambda a, b: mg.lu(a)[1:], [SAME, LINEAR]),
    "cholesky": Routine("definite", lambda a, b: mg.cholesky(a), [(0.5, 0)]),
    "qr": Routine("general", moduli(mg.qr, 0, 1), [SAME, LINEAR]),
    "tall qr": Routine("tall", moduli(mg.qr, 0, 1), [SAME, LINEAR]),
    "lstsq": Routine("tall", lambda a, b: mg.lstsq(a, b)[::3], [SOLUTION, LINEAR]),
    "pinv": Routine("tall", lambda a, b: mg.pinv(a), [INVERSE]),
    "det": Routine("general", lambda a, b: mg.det(a[..., 1:3, :2]), [(2, 0)]),
    "norm": Routine(
        "tall", lambda a, b: tuple(mg.norm(a, ord=k) for k in ("fro", 1, np.inf)), [LINEAR] * 3
    ),
    "LU.solve": Routine("general", lambda a, b: mg.LU(a).solve(b, trans="T"), [SOLUTION], ALONE),
    "LU.rcond": Routine("general", kept(mg.LU, "rcond", uses_b=False), [SAME], ALONE),
    "Cholesky.inv": Routine("definite", kept(mg.Cholesky, "inv", uses_b=False), [INVERSE], ALONE),
    "LDL.solve": Routine("indefinite", kept(mg.LDL, "solve"), [SOLUTION], ALONE),
    "LDL.inertia": Routine("indefinite", lambda a, b: np.array(mg.LDL(a).inertia), [SAME], ALONE),
    "QR.solve": Routine("tall", kept(mg.QR, "solve"), [SOLUTION], ALONE),
    "QR.apply_q": Routine(
        "general", lambda a, b: abs(mg.QR(a).apply_q(b, trans="C")), [(0, 1)], ALONE
    ),
    "matmul": Routine("general", mg.matmul, [(1, 1)]),
    "eigh": Routine("indefinite", moduli(mg.eigh, 0, 1), [LINEAR, SAME]),
    "eigvalsh": Routine("indefinite", lambda a, b: mg.eigvalsh(a), [LINEAR]),
    "svd": Routine("tall", moduli(mg.svd, 0, 1), [SAME, LINEAR]),
    "svdvals": Routine("general", lambda a, b: mg.svdvals(a), [LINEAR]),
    "tridiagonalize": Routine("indefinite", moduli(mg.tridiagonalize, 0, 1), [LINEAR, LINEAR]),
    "bidiagonalize": Routine("tall", moduli(mg.bidiagonalize, 0, 1), [LINEAR, LINEAR]),
    "tridiagonal": Routine("definite", bands(mg.solve_tridiagonal, 1), [SOLUTION], BANDS),
    "periodic": Routine(
        "definite", bands(mg.solve_tridiagonal, 1, periodic=True), [SOLUTION], BANDS
    ),
    "pivoted bands": Routine("general", bands(mg.solve_tridiagonal, 1), [SOLUTION], BANDS),
    "pentadiagonal": Routine("general", bands(mg.solve_pentadiagonal, 2), [SOLUTION], BANDS),
    "blocks": Routine("general", blocks, [SOLUTION], UNCUT_BANDS),
    "cg": Routine("definite", krylov("cg"), [SOLUTION], WHOLE, True),
    "cg ic0": Routine("definite", krylov("cg", mg.sparse.ic0), [SOLUTION], WHOLE, True),
    "gmres": Routine("indefinite", krylov("gmres"), [SOLUTION], WHOLE, True),
    "gmres ilu0": Routine("indefinite", krylov("gmres", mg.sparse.ilu0), [SOLUTION], WHOLE, True),
    "bicgstab": Routine("definite", krylov("bicgstab", mg.sparse.jacobi), [SOLUTION], WHOLE, True),
    "sparse triangle": Routine("definite", substitution, [SOLUTION], WHOLE),
    "expm_multiply": Routine("general", propagation, [(0, 1)], WHOLE),
    "expm_frechet": Routine("general", derivative, [LINEAR], WHOLE),
}


def times_two_to(x, exponent):
    """The result has a wider range than any of the library's dtypes."""
    return x.astype(np.result_type(x, np.longdouble)) * np.longdouble(2) ** exponent


def results_of(routine, xp, where, a, b):
    a, b = (xp.asarray(x[None] if where == "stack" else x) for x in (a, b))
    if where in ("grid", "pieces"):
        a, b = mg.asarray(a, chunks=2), mg.asarray(b, chunks=2)
    results = routine.call(a, b)
    return [mg.to_numpy(x) for x in (results if isinstance(results, tuple) else [results])]


def exponents(dtype, flushes, seed):
    """Return pairs of even exponents for a and b: the corners of the range, and a few inside it."""
    limits = np.finfo(dtype)
    low, high = (
        limits.minexp + 26 if flushes else limits.minexp - limits.nmant + 1,
        limits.maxexp - 6,
    )
    low += low % 2
    inside = np.random.default_rng(list(seed.encode())).integers(low // 2, high // 2, (2, 2)) * 2
    return [(low, low), (low, high), (high, high), (low // 4 * 2, low), *inside.tolist()]


@pytest.mark.parametrize(
    ("name", "where"), [(name, where) for name in ROUTINES for where in ROUTINES[name].places]
)
def test_the_answer_scales_with_the_operands(here, name, where):
    routine = ROUTINES[name]
    # The cases share out the dtypes. Each gets both precisions and both kinds, unless it is slow.
    chars = ("fD", "dF", "Df", "Fd")[(len(name) + len(where)) % 4]
    for dtype in map(np.dtype, chars[:1] if where in ("grid", "pieces") else chars):
        (a, b), limits = operands(routine.kind, dtype), np.finfo(dtype)
        flushes = here.on_gpu and limits.bits == 32
        floor = limits.tiny if flushes else 2 * limits.smallest_subnormal
        with on_threads((2, 2), here.on_gpu) if where == "grid" else nullcontext():
            run = partial(results_of, routine, here.xp, where)
            plain = run(a, b)
            pairs = exponents(dtype, flushes, name + where)
            for i, j in pairs if any(q for _, q in routine.powers) else dict(pairs).items():
                given = times_two_to(a, i).astype(dtype), times_two_to(b, j).astype(dtype)
                powers = (i * p + j * q for p, q in routine.powers)
                expected = list(map(times_two_to, plain, powers))
                size = max(np.maximum(abs(x.real), abs(x.imag)).max() for x in expected)
                if routine.iterates and limits.smallest_subnormal < size < limits.tiny / limits.eps:
                    continue  # Whether the rounded solution meets the tolerance is down to luck.
                if limits.tiny * routine.iterates <= size < limits.max:
                    for x, right in zip(run(*given), expected, strict=True):
                        allowed = 200 * limits.eps * abs(right).max() + floor
                        assert abs(x - right).max() <= allowed, (dtype, i, j)
                elif routine.places in (BANDS, UNCUT_BANDS):
                    assert np.isnan(run(*given)[0]).all(), (dtype, i, j)
                else:
                    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
                        run(*given)


BLOCKS = pytest.mark.parametrize("block", [None, 1])


def forms(here, *operands, block):
    """Yield the operands alone, with this block, and without one as a stack too."""
    yield [here.put(np.asarray(x)) for x in operands], {"block": block}
    if not block:
        yield [here.put(np.asarray(x)[None]) for x in operands], {}


@BLOCKS
def test_a_solution_whose_terms_overflow(here, block):
    a, b = 1e300 * np.array([[1, 1], [1, 1 + 1e-10]]), 1e300 * np.array([[1], [2]])
    for given, options in forms(here, a, b, block=block):
        x = mg.to_numpy(mg.solve(*given, **options)).ravel()
        np.testing.assert_allclose(x, [-1e10, 1e10], rtol=1e-5)


@BLOCKS
@pytest.mark.filterwarnings("ignore::multigpu.IllConditionedWarning")
@pytest.mark.parametrize("large", [1e300, 1e307, np.float32(1e37)])
def test_entries_from_both_ends_of_the_range_keep_their_digits(here, large, block):
    d = np.array([large, 1 / large])
    for (a, b), options in forms(here, np.diag(d), np.c_[d, np.ones_like(d)], block=block):
        assert abs(mg.to_numpy(mg.slogdet(a, **options)[1]).item()) < 1000 * eps(float) + 2 * eps(
            d.dtype
        )
        for solve in (mg.solve, partial(mg.solve, assume_a="pos"), mg.solve_triangular):
            x = mg.to_numpy(solve(a, b, **options)).squeeze()
            np.testing.assert_allclose(x, np.c_[[1, 1], 1 / d], rtol=4 * eps(d.dtype))


@BLOCKS
def test_growth_at_the_top_of_the_range(here, block):
    a = np.float32([[2e38, 2e38], [2e38, -2e38]])
    for (matrix, b), options in forms(here, a, a[:, :1], block=block):
        np.testing.assert_array_equal(mg.to_numpy(mg.solve(matrix, b, **options)).ravel(), [1, 0])
        np.testing.assert_allclose(
            mg.to_numpy(mg.slogdet(matrix, **options)[1]), math.log(8e76), 1e-6
        )
        with pytest.raises(np.linalg.LinAlgError, match=r"U .*overflows float32"):
            mg.lu(matrix, **options)


@BLOCKS
@pytest.mark.parametrize("function", [mg.eigvalsh, mg.svdvals, mg.qr, mg.tridiagonalize])
def test_a_norm_beyond_the_range_is_refused(here, function, block):
    for (a,), options in forms(here, np.full((5, 5), 1e308), block=block):
        with pytest.raises(np.linalg.LinAlgError, match="overflows float64"):
            function(a, **({} if function is mg.tridiagonalize else options))


@BLOCKS
def test_a_triangular_solve_that_grows_out_of_range_is_refused(here, block):
    a = np.eye(12) - 1e30 * np.eye(12, k=1)
    for given, options in forms(here, a, np.ones((12, 1)), block=block):
        with pytest.raises(np.linalg.LinAlgError, match=r"the solution.* overflows"):
            mg.solve_triangular(*given, **options)


@BLOCKS
@pytest.mark.filterwarnings("ignore::multigpu.IllConditionedWarning")
@pytest.mark.parametrize("unit", [1, 1j])
@pytest.mark.parametrize("n", [3, 20])
def test_subnormal_pivots(here, n, unit, block):
    """The second pivot needs a swap, and the row under it a multiplier."""
    tiny, a = 2.0**-1030, np.eye(n) * unit
    a[1:3, 1:3] = np.array([[tiny, 1], [2 * tiny, 0]]) * unit
    for (matrix, b), options in forms(here, a, a[:, 1:2], block=block):
        sign, log = map(mg.to_numpy, mg.slogdet(matrix, **options))
        np.testing.assert_allclose([sign.item(), log.item()], [-(unit**n), math.log(2 * tiny)])
        x = mg.to_numpy(mg.solve(matrix, b, **options)).ravel()
        np.testing.assert_allclose(x, np.eye(n)[1], atol=1e-15)
    with mg.LU(here.put(a), block=block) as factor:
        x = mg.to_numpy(factor.solve(a[1], trans="T"))
        np.testing.assert_allclose(x, np.eye(n)[1], atol=1e-15)


@pytest.mark.parametrize("block", [None, 64])
def test_a_vandermonde_matrix_whose_pivots_underflow(here, block):
    a = np.vander(np.linspace(0, 1, 300)).astype(np.float32)
    for (matrix,), options in forms(here, a, block=block):
        p, l, u = (mg.to_numpy(x).squeeze() for x in mg.lu(matrix, **options))
        assert abs(l).max() <= 1 and relative_error(wide(l)[p] @ wide(u), a) < 4 * eps(a.dtype)


@pytest.mark.parametrize("cls", [mg.LU, mg.Cholesky, mg.QR, mg.LDL])
def test_a_factor_of_extreme_scale_is_saved_whole_or_not_at_all(no_cluster, tmp_path, cls):
    a, b = operands("definite", np.dtype(float))
    for i, scale in enumerate((2.0**-1020, 2.0**1018)):
        mg.save(tmp_path / f"{i}.zarr", cls(a * scale))
        x = mg.load(tmp_path / f"{i}.zarr").solve(b * scale)
        np.testing.assert_allclose(x, np.linalg.solve(a, b), rtol=1e-13)
    if cls is not mg.Cholesky:
        with pytest.raises(ValueError, match="would lose digits"):
            mg.save(tmp_path / "tiny.zarr", cls(a * 2.0**-1060))
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0.zarr", "1.zarr"]


def test_rows_of_very_different_sizes_in_pieces(lazy):
    s = np.array([1, 1e-310, 1, 1], complex)
    given = (lazy.put(x, chunks=2) for x in (s, 4 * s, s, np.array([5, 6, 6, 5]) * s))
    np.testing.assert_allclose(mg.to_numpy(mg.solve_tridiagonal(*given)), 1, rtol=1e-12)


TURN, CHAIN = np.array([[0.0, 1], [-1, 0]]), np.array([[-1.0, 1], [2, -2]])


@pytest.mark.parametrize(
    ("dtype", "size", "b", "t"), [("f", 1e-21, 1e-25, 1e21), ("d", 1e160, 1e160, 1e-160)]
)
def test_only_the_product_of_time_and_matrix_need_be_in_range(here, dtype, size, b, t):
    a, b = scipy.sparse.csr_array((size * TURN).astype(dtype)), np.full(2, b, dtype)
    x = mg.to_numpy(mg.sparse.expm_multiply(a, here.put(b), t=t))
    np.testing.assert_allclose(x / b, [np.cos(1) + np.sin(1), np.cos(1) - np.sin(1)], 1e-6)


@pytest.mark.parametrize("n", [2, 8, 70])
@pytest.mark.parametrize(("dtype", "size"), [("f", 1e8), ("f", 1e9), ("d", 1e20)])
def test_a_fast_chain_reaches_its_steady_state(here, dtype, size, n):
    a = np.kron(np.eye(n // 2), size * CHAIN).astype(dtype)
    np.testing.assert_allclose(mg.to_numpy(mg.expm(here.put(a)))[0, :2], [2 / 3, 1 / 3], 1e-6)


def test_an_exponential_with_no_correct_digit_is_never_given_silently(here):
    c, s = math.cos(1e20), math.sin(1e20)
    hopeless, stiff = (
        [1e40 * TURN, 1e40 * CHAIN, 1e20 * np.outer([1, 1], [1, -1])],
        [[-1e40, 1e40], [0, 0]],
    )
    turned, absorbed, *others = mg.to_numpy(
        mg.expm(here.put(np.array([1e20 * TURN, stiff, *hopeless])))
    )
    np.testing.assert_allclose([turned, absorbed], [[[c, s], [-s, c]], [[0, 1], [0, 1]]], atol=1e-8)
    assert np.isnan(others).all()
    for a in (1e20 * TURN, (1e9 * CHAIN).astype(np.float32)):
        with pytest.warns(mg.IllConditionedWarning, match="no correct digit"):
            mg.expm(here.put(a), block=1)
