import numpy as np
import pytest

import multigpu as mg
from multigpu.dense.factorizations import householder
from tests.support import (
    SPECTRA,
    is_near,
    is_orthonormal,
    random,
    spectra,
    transposed,
    wide,
    with_singular_values,
)

FACTORS = [((45, 30), 16, (20, 20)), ((30, 45), 16, 20), ((400, 12), None, (45, 12))]
"""Blocks of reflections, tall and wide, and a tree."""


def check(a, q, r):
    k = min(a.shape[-2:])
    assert (q.shape, r.shape) == ((*a.shape[:-1], k), (*a.shape[:-2], k, a.shape[-1]))
    assert q.dtype == r.dtype == a.dtype
    assert not np.tril(mg.to_numpy(r), -1).any()
    assert is_orthonormal(q)
    assert is_near(wide(q) @ wide(r), a, a.dtype)


@pytest.mark.parametrize(("shape", "block", "chunks"), [*FACTORS, ((37, 37), None, 10)])
def test_factors(place, dtype, shape, block, chunks):
    a = random(shape, dtype)
    check(a, *mg.qr(place.put(a, chunks), block=block))


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("shape", "block"), [((50, 40), 16), ((500, 20), None)])
def test_any_condition(here, dtype, spectrum, shape, block):
    a = with_singular_values(shape, spectra(shape[1], dtype)[spectrum], dtype)
    check(a, *mg.qr(here.put(a), block=block))


@pytest.mark.parametrize("kind", ["random", "graded", "rotation", "triangular"])
def test_panels_by_products_or_else_by_columns(here, monkeypatch, dtype, kind):
    monkeypatch.setattr(householder, "BY_PRODUCTS_FROM", {"cpu": 1, "cuda": 1})
    taken, by_products = [], householder._by_products
    monkeypatch.setattr(
        householder, "_by_products", lambda *args: taken.append(by_products(*args)) or taken[-1]
    )
    a = {
        "random": random((200, 40), dtype),
        "graded": with_singular_values((100, 16), spectra(16, dtype)["graded"], dtype),
        "rotation": np.roll(np.eye(100, 16), 1, axis=1),
        "triangular": np.triu(random((200, 40), dtype)) - 8 * np.eye(200, 40),
    }[kind].astype(dtype)
    check(a, *mg.qr(here.put(a), block=16))
    assert set(taken) == {kind in ("random", "triangular")}


def test_tall_matrices_on_either_side_of_each_method_s_limit(here, dtype):
    for digits in np.arange(0, -np.log10(np.finfo(dtype).eps), 0.5):
        a = with_singular_values((300, 20), np.logspace(0, -digits, 20), dtype)
        check(a, *mg.qr(here.put(a)))


@pytest.mark.parametrize("shape", [(30, 20), (300, 20), (40, 5, 3), (2, 30, 20)])
def test_extreme_scales(here, dtype, shape):
    a, huge = random(shape, dtype), float(np.finfo(dtype).max) ** 0.7
    for scale in (huge, 1 / huge, np.geomspace(1, 1 / huge, shape[-1])):
        q, r = mg.qr(here.put((a * scale).astype(dtype)))
        assert is_orthonormal(q)
        assert is_near(wide(q) @ wide(r) / scale, a, dtype)


@pytest.mark.parametrize("chunks", [(24, 12), (5, 12), (1000, 4), (300, 5), ((3, 990, 0, 7), 12)])
def test_a_tree_over_any_chunks(lazy, chunks):
    a = random((1000, 12)) if chunks[0] != 5 else random((100, 12))
    a[:50] = 0  # leaves of no rank
    check(a, *mg.qr(lazy.put(a, chunks)))


def test_a_tall_q_keeps_the_rows_where_they_are(team):
    a = mg.asarray(random((800, 10)), chunks=(100, 10))
    assert mg.qr(a)[0].chunks == a.chunks


@pytest.mark.parametrize(("shape", "block", "chunks"), FACTORS)
def test_q_applies_from_either_side(place, shape, block, chunks):
    with mg.QR(place.put(random(shape, complex), chunks), block=block) as f:
        q = mg.to_numpy(f.Q)
        for trans, count in zip("NTC", (3, 20, 1), strict=True):
            op = transposed(q, trans)
            c, d = random((op.shape[1], count), complex), random((count, len(op)))
            assert is_near(f.apply_q(place.put(c), trans=trans), op @ c, float)
            assert is_near(f.apply_q(d, side="right", trans=trans), d @ op, float)
        vector, stack = random(len(q)), random((2, 3, q.shape[1], 2), complex)
        assert is_near(f.apply_q(place.put(vector), side="right"), vector @ q, float)
        assert is_near(f.apply_q(place.put(stack)), q @ stack, float)


@pytest.mark.parametrize(("shape", "block", "chunks"), [FACTORS[0], FACTORS[2]])
def test_solve_minimizes_the_residual(place, shape, block, chunks):
    a, b = random(shape), random((shape[0], 2), complex, seed=1)
    expected = np.linalg.lstsq(a, b)[0]
    with mg.QR(place.put(a, chunks), block=block) as f:
        assert is_near(f.solve(place.put(b)), expected, float)
        assert is_near(f.solve(b[:, 0]), expected[:, 0], float)
        q = f.Q
    assert is_orthonormal(q)
    for use in (lambda: f.Q, lambda: f.R, lambda: f.solve(b)):
        with pytest.raises(ValueError, match="closed"):
            use()
    assert is_near(mg.QR(a, block=block).solve(place.put(b)), expected, float)


@pytest.mark.parametrize("rows", [12, 100])
def test_solve_notices_dependent_columns(place, rows):
    a = random((rows, 6))
    a[:, 4] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.QR(place.put(a)).solve(np.ones(rows))
    assert caught.value.index == 4
    a[:, 4] = 1e-20 * random(rows, seed=1)
    with pytest.warns(mg.IllConditionedWarning):
        mg.QR(place.put(a)).solve(np.ones(rows))


@pytest.mark.parametrize(
    "shape",
    [
        (0, 0),
        (3, 0),
        (0, 3),
        (1, 1),
        (9, 1),
        (1, 9),
        (2, 30, 5, 3),
        (30, 3, 5),
        (2, 20, 20),
        (0, 2, 3),
        (2, 3, 0),
    ],
)
def test_stacks_and_small_sizes(place, shape):
    a = random(shape, np.complex64)
    if a.size and a.ndim > 2:
        a[..., 0, :, :], a[..., 1, :, :] = 0, 1
    q, r = mg.qr(place.put(a))
    check(a, q, r)
    assert is_near(mg.qr(place.put(a), mode="r"), r, a.dtype)


@pytest.mark.parametrize(("shape", "block", "chunks"), FACTORS)
def test_nan_is_located(place, shape, block, chunks):
    a = random(shape)
    a[-1, 11] = np.nan
    with pytest.raises(ValueError, match=f"nan at row {shape[0] - 1}, column 11"):
        mg.QR(place.put(a, chunks), block=block)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.apply_q(np.ones(5)), r"needs 3 rows.*\(5, 3\) and \(5,\)"),
        (lambda f: f.apply_q(np.ones((2, 3)), side="right"), "needs 5 columns"),
        (lambda f: f.apply_q(np.ones(3), side="L"), "'left', 'right'"),
        (lambda f: f.solve(np.ones(3)), r"\(5, 3\) and \(3,\)"),
        (lambda f: mg.QR(np.ones((3, 5))).solve(np.ones(3)), "mg.lstsq"),
        (lambda f: mg.qr(np.eye(2), mode="complete"), "'reduced', 'r'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(mg.QR(random((5, 3))))


@pytest.mark.parametrize("rows", [12, 1000])
def test_a_repeated_column_always_warns(here, rows):
    for seed in range(30):
        a = random((rows, 3), seed=seed)
        a[:, 2] = a[:, 0]
        with pytest.raises((mg.IllConditionedWarning, mg.SingularMatrixError)):  # as an error
            mg.QR(here.put(a)).solve(np.ones(rows))


def test_assigning_to_q_or_r_leaves_the_factor_alone(place):
    a = random((40, 2))
    f = mg.QR(place.put(a, -1))
    for x in (f.Q, f.R):
        x[0, 0] = 777
    check(a, f.Q, f.R)


@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (40, 1)])
def test_a_column_whose_length_overflows_is_an_error(here, shape):
    a = np.ones(shape, "f4")
    a[:, -1] = 3e38
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        mg.qr(here.put(a), block=1)


@pytest.mark.parametrize("chunks", [(100, 8), -1])
def test_a_block_wider_than_a_tall_matrix_still_spreads_it(team, chunks):
    a = random((400, 8))
    q, r = mg.qr(mg.asarray(a, chunks=chunks), block=16)
    assert q.numblocks[0] >= len(team.devices)
    check(a, q, r)
