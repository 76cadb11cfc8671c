import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.support import backward_error, eps, growing, random, relative_error, transposed, wide


@pytest.mark.parametrize("block", [None, 32])
def test_pivots_come_from_the_whole_column(place, dtype, block):
    a, b = random((157, 157), dtype), random((157, 3), dtype, seed=1)
    a[:32, :32] *= 1e-20
    with mg.LU(place.put(a), block=block) as f:
        l, u = wide(f.L), wide(f.U)
        assert relative_error(l @ u, a[f.perm]) < 157 * eps(dtype)
        assert np.abs(l).max() <= np.sqrt(2)  # complex pivots are chosen by |re| + |im|
        assert np.array_equal(np.triu(l), np.eye(157))
        assert not np.tril(u, -1).any()
        for trans in "NTC":
            x = f.solve(b, trans=trans)
            assert x.dtype == dtype
            assert backward_error(transposed(a, trans), x, b) < 157 * eps(dtype)


@pytest.mark.parametrize("tiny", [1e-20, 0])
def test_a_tiny_leading_block(place, tiny):
    a = np.block([[tiny * np.eye(2), np.eye(2)], [np.eye(2), np.eye(2)]])
    x = mg.solve(place.put(a), [1, 2, 3, 4], block=2)
    np.testing.assert_allclose(mg.to_numpy(x), [2, 2, 1, 2], rtol=1e-15)


@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("shape", [(45, 45), (70, 37), (37, 70), (32, 64), (1, 5), (5, 1)])
def test_lu_is_scipys(place, shape, block):
    a = random(shape)
    p, l, u = mg.lu(place.put(a), block=block)
    expected = scipy.linalg.lu(a, p_indices=True)
    assert np.array_equal(p, expected[0])
    assert relative_error(l, expected[1]) < 1e-13
    assert relative_error(u, expected[2]) < 1e-13


def test_slogdet(place, dtype):
    for seed in range(3):
        a = random((20, 20), dtype, seed)
        sign, log = mg.LU(place.put(a), block=8).slogdet()
        assert (sign.dtype, log.dtype) == (dtype, np.finfo(dtype).dtype)
        assert (sign, log) == pytest.approx(np.linalg.slogdet(wide(a)), rel=1000 * eps(dtype))


@pytest.mark.parametrize("block", [None, 16])
def test_a_singular_matrix_factors_but_does_not_solve(place, block):
    a = random((50, 50))
    a[:, [37, 49]] = 0
    f = mg.LU(place.put(a), block=block)
    assert relative_error(wide(f.L) @ wide(f.U), a[f.perm]) < 1e-14
    assert f.slogdet() == (0, -np.inf)
    for trans in "NT":
        with pytest.raises(mg.SingularMatrixError, match="pivot 37 ") as caught:
            f.solve(np.ones(50), trans=trans)
        assert caught.value.index == 37


@pytest.mark.parametrize("block", [None, 2100])
def test_panels_wider_than_one_run_of_swaps(here, block):
    a, b = random((4300, 4300), np.float32), random(4300, np.float32)
    with mg.LU(here.put(a), block=block) as f:
        for trans in "NT":
            x = f.solve(b, trans=trans)
            assert backward_error(transposed(a, trans), x, b) < 100 * eps(np.float32)


def test_growth_beyond_the_range_is_refused(here):
    a = growing(140)
    for matrices, block in ((a, None), (a, 32), (a[None], None)):
        with pytest.raises(np.linalg.LinAlgError, match="overflows"):
            mg.solve(here.put(matrices), a[0], block=block)


def test_a_large_panel_is_factored_by_halves_on_the_cpu(monkeypatch):
    a = random((90, 70))
    whole = mg.lu(a)
    monkeypatch.setattr("multigpu.backend.cpu.lapack._COPIED_BYTES", 4000)
    for x, expected in zip(mg.lu(a), whole, strict=True):
        np.testing.assert_allclose(x, expected, atol=1e-12)
