import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import multigpu as mg
from tests.exact.oracles import canonical, digits

pytestmark = pytest.mark.filterwarnings("error:a holds")

BIG = 2**63 + 1


def vectors(a):
    return mg.integer_nullspace(a, lattice=False).T.tolist()


@pytest.mark.parametrize(
    "a",
    [
        [[BIG, -1]],
        [[BIG, -1.0]],
        [(np.uint64(BIG), np.int8(-1))],
        [[Fraction(2 * BIG, 2), Decimal("-1.0")]],
        pd.DataFrame({"x": np.array([BIG], np.uint64), "y": [-1]}),
        da.from_array(np.array([[BIG, -1]], object), chunks=1),
    ],
    ids=["list", "with a float", "scalars", "rationals", "frame", "dask"],
)
def test_integers_never_pass_through_floats(no_cluster, a):
    assert vectors(a) == [[1, BIG]]


def test_unsigned_integers_keep_their_top_bit(place):
    assert vectors(place.put(np.array([[BIG, 2]], np.uint64))) == [[-2, BIG]]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float32", "float64"])
def test_any_dtype_that_holds_whole_numbers(here, dtype):
    a = abs(digits(6, 4)).astype(dtype)
    operand = here.put(a)
    assert vectors(operand.T[::-1]) == canonical(a.T)
    assert (mg.to_numpy(operand) == a).all()


@pytest.mark.parametrize("value", [0.5, np.nan, -np.inf])
def test_other_floats_are_named(place, value):
    a = np.ones((3, 4))
    a[2, 1] = value
    with pytest.raises(ValueError, match=f"holds {value} at row 2, column 1"):
        vectors(place.put(a, chunks=2))


@pytest.mark.parametrize("value", [np.float64(2**53), np.float64(1e23), np.float32(2**24)])
def test_floats_that_may_have_been_rounded_are_taken_as_stored_and_warn(value):
    with pytest.warns(UserWarning, match="row 0, column 1, which is so large"):
        assert vectors(np.array([[-1, value]], value.dtype)) == [[int(value), 1]]


@pytest.mark.parametrize(
    ("a", "error", "message"),
    [
        ([[1, Fraction(1, 3)]], ValueError, "1/3 at row 0, column 1"),
        ([[1, Fraction(10**5000, 3)]], ValueError, "fraction at row 0, column 1"),
        ([[2**70], [float("nan")]], ValueError, "nan at row 1, column 0"),
        (scipy.sparse.csc_array([[0, 1], [0, 2.5]]), ValueError, "2.5 at row 1, column 1"),
        ([[1, "2"]], TypeError, "str at row 0, column 1"),
        ([[1, None]], TypeError, "NoneType at row 0, column 1"),
        (np.array([[1j, 1]]), TypeError, "not complex128"),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), TypeError, "masked"),
        (np.ma.array([[1, 2**70]], mask=[[0, 1]]), TypeError, "masked"),
        ([1, 2], ValueError, r"not of shape \(2,\)"),
        ([[1, 2], [3]], ValueError, "equal length"),
        (np.ones((2, 2, 2)), ValueError, "must be a matrix"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_bad_input_is_refused(a, error, message):
    with pytest.raises(error, match=message):
        vectors(a)


def test_lattice_must_be_a_truth_value():
    with pytest.raises(ValueError, match="True or False"):
        mg.integer_nullspace([[1, 2]], lattice="no")


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dok", "dia", "bsr"])
def test_sparse_input(form):
    a = digits(4, 7) * (digits(4, 7, seed=1) > 0)
    assert vectors(scipy.sparse.coo_matrix(a).asformat(form)) == canonical(a)


@pytest.mark.parametrize(("dtype", "value"), [("int8", 100), ("int64", 2**62), ("f4", 2**24 - 1)])
def test_duplicates_add_up_exactly(dtype, value):
    data = np.array([value, -1, value, value], dtype)
    a = scipy.sparse.coo_array((data, ([0, 0, 0, 0], [0, 1, 0, 0])))
    assert vectors(a) == [[1, 3 * value]]
    assert a.nnz == 4


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
def test_sparse_input_on_a_gpu(no_cluster, monkeypatch, form):
    import cupyx.scipy.sparse

    monkeypatch.delattr("multigpu.exact.nullspace.by_flint")
    a = digits(4, 7) * (digits(4, 7, seed=1) > 0)
    on_host = scipy.sparse.coo_matrix(a.astype(float)).asformat(form)
    assert vectors(getattr(cupyx.scipy.sparse, f"{form}_matrix")(on_host)) == canonical(a)


def test_a_sparse_array_whose_dense_form_is_on_the_workers(lazy):
    a = digits(3, 5)
    assert vectors(mg.sparse.asarray(lazy.put(a))) == canonical(a)


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (np.ones((1, 4097)), "4,096 columns"),
        (scipy.sparse.coo_array((10**9, 4000)), "16,777,216 entries"),
        (da.ones((10**6, 100)), "16,777,216 entries"),
        ([[2**2**18 * 3, 1]], "limit is 262,144"),
        (np.broadcast_to(2**62, (600, 2400)), "limit is 4,294,967,296"),
    ],
    ids=["columns", "sparse", "lazy", "bits", "bytes"],
)
def test_beyond_the_limits_it_refuses_before_any_elimination(no_cluster, monkeypatch, a, message):
    monkeypatch.delattr("multigpu.exact.nullspace.by_flint")
    with pytest.raises(ValueError, match=message):
        vectors(a)


def test_without_flint_the_package_imports_and_the_error_names_the_extra():
    code = "import sys; sys.modules['flint'] = None; import multigpu as mg; print('imported'); "
    command = [sys.executable, "-c", code + "mg.integer_nullspace([[1, 2]])"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "imported\n"
    assert ".[exact]" in result.stderr
