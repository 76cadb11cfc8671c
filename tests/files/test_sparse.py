import io
import zipfile

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.files import formats
from tests.files.test_npy import claiming
from tests.support import random

DENSE = np.triu(random((4, 6), complex))


@pytest.mark.parametrize("ending", formats.SPARSE)
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_every_format_comes_back_as_a_sparse_array(tmp_path, ending, form):
    for i, x in enumerate([DENSE, np.zeros((2, 3)), np.eye(3, dtype=bool)]):
        mg.save(tmp_path / f"{i}{ending}", scipy.sparse.coo_matrix(x).asformat(form))
        loaded = mg.load(tmp_path / f"{i}{ending}")
        assert isinstance(loaded, scipy.sparse.sparray)
        np.testing.assert_array_equal(loaded.toarray(), x)


@pytest.mark.parametrize("ending", formats.SPARSE)
def test_one_that_is_on_the_workers(cluster, tmp_path, ending):
    mg.save(tmp_path / f"x{ending}", mg.sparse.asarray(DENSE, blocksize=2))
    np.testing.assert_array_equal(mg.load(tmp_path / f"x{ending}").toarray(), DENSE)


@pytest.mark.gpu
@pytest.mark.parametrize("ending", formats.SPARSE)
def test_cupy(tmp_path, ending):
    import cupyx.scipy.sparse

    mg.save(tmp_path / f"x{ending}", cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(DENSE)))
    np.testing.assert_array_equal(mg.load(tmp_path / f"x{ending}").toarray(), DENSE)


def as_npy(x):
    np.save(file := io.BytesIO(), x)
    return file.getvalue()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"indices.npy": as_npy([0, 7])}, "indices must be < 2"),
        ({"indices.npy": as_npy([0, 0.5])}, "not integers"),
        ({"indptr.npy": as_npy([0, 3, 2])}, "non-decreasing"),
        ({"data.npy": as_npy(np.array([{}, {}]))}, "unpickled"),
        ({"data.npy": claiming((10**12,))}, "truncated"),
        ({"data.npy": None}, "data"),
        ({"format.npy": None}, "no SciPy sparse matrix"),
        ({}, "not a whole"),
    ],
)
def test_damage_is_refused(tmp_path, members, message):
    scipy.sparse.save_npz(whole := io.BytesIO(), scipy.sparse.eye_array(2, format="csr"))
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "a.npz", "w") as new:
        for name in old.namelist():
            if data := members.get(name, old.read(name)):
                new.writestr(name, data)
    if not members:
        (tmp_path / "a.npz").write_bytes(whole.getvalue()[:-30])
    with pytest.raises(mg.FormatError, match=rf"a\.npz.*{message}"):
        mg.load(tmp_path / "a.npz")
