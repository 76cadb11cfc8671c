import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import multigpu as mg
from tests.sparse.matrices import given, is_close, poisson, read, scattered
from tests.support import precise_expm, random


@pytest.mark.parametrize("t", [0.01, -3])
def test_it_is_the_exponential_times_b(place, dtype, t):
    m, b = scattered((30, 30), dtype), random((30, 2) if t < 0 else 30, dtype)
    expected = (precise_expm(t * m.toarray().astype(np.result_type(dtype, float))) @ b).astype(
        dtype
    )
    assert is_close(mg.sparse.expm_multiply(given(place, m), place.put(b, 8), t=t), expected, 300)


def test_imaginary_time_keeps_the_norm(place):
    m, b = poisson(6), random(36)
    x = mg.sparse.expm_multiply(given(place, m, (2, 2)), b, t=-4j)
    assert is_close(x, precise_expm(-4j * m.toarray()) @ b, 3000)


def test_columns_of_very_different_sizes(here):
    m, b = -poisson(5), random((25, 2)) * [1e-200, 1e200]
    x, expected = mg.sparse.expm_multiply(given(here, m), b), precise_expm(m.toarray()) @ b
    assert all(is_close(x[:, j], expected[:, j], 300) for j in range(2))


def test_a_huge_norm_with_small_powers_takes_few_steps(place):
    m = scipy.sparse.csr_array([[1, 1e12], [0, -1]])
    x = mg.to_numpy(mg.sparse.expm_multiply(given(place, m), [0, 1]))
    assert x == pytest.approx([1e12 * np.sinh(1), np.exp(-1)], rel=1e-13)


def test_a_nilpotent_matrix_gives_pascals_triangle(place):
    m = scipy.sparse.diags_array(np.arange(1.0, 9), offsets=-1).tocsr()
    x = mg.to_numpy(mg.sparse.expm_multiply(given(place, m), np.eye(9)))
    assert x[-1] == pytest.approx([1, 8, 28, 56, 70, 56, 28, 8, 1], rel=1e-14)


def test_a_factor_beyond_the_range_with_a_result_within_it(here):
    for rate, size in ((np.float32(-110), 1e30), (np.float64(720), 1e-300)):
        m = scipy.sparse.csr_array([[rate]])
        x = mg.to_numpy(mg.sparse.expm_multiply(given(here, m), np.array([size], m.dtype)))
        assert x[0] == pytest.approx(np.exp(float(rate) + np.log(size)), rel=1e-5, abs=0)


def test_nothing_to_do(place):
    b = random(4)
    assert is_close(mg.sparse.expm_multiply(given(place, poisson(2)), b, t=0), b, 0)
    assert is_close(mg.sparse.expm_multiply(given(place, scipy.sparse.csr_array((4, 4))), b), b, 0)
    assert mg.sparse.expm_multiply(given(place, poisson(2)), np.ones((4, 0))).shape == (4, 0)


@pytest.mark.parametrize(("name", "t"), [("jpwh_991", 1), ("young1c", 0.02)])
def test_public_matrices(place, public_matrix, name, t):
    m = read(public_matrix(name))
    b = random(m.shape[0], m.dtype)
    expected = scipy.sparse.linalg.expm_multiply(t * m, b)
    assert is_close(mg.sparse.expm_multiply(given(place, m), b, t=t), expected, len(b))


def test_what_cannot_be_done_raises(here):
    a, b = given(here, poisson(3)), np.ones(9)
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        mg.sparse.expm_multiply(a, b, t=500)
    with pytest.raises(np.linalg.LinAlgError, match="products"):
        mg.sparse.expm_multiply(a, b, t=-1e12)
    with pytest.raises(ValueError, match="b holds nan at row 0"):
        mg.sparse.expm_multiply(a, b * np.nan)
    with pytest.raises(ValueError, match="finite"):
        mg.sparse.expm_multiply(a, b, t=[1, np.nan])
