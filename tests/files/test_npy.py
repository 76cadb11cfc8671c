import io

import numpy as np
import pytest

import multigpu as mg
from multigpu.files import chunking, npy, strided
from tests.support import random


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("chunks", ["auto", (3, 2, 700), (7, 5, 3)])
@pytest.mark.parametrize("dtype", ["<f8", ">c8", ">i2", "?"])
def test_any_order_endianness_and_chunks(no_cluster, tmp_path, monkeypatch, order, chunks, dtype):
    for module in (chunking, npy, strided):
        monkeypatch.setattr(module, "PIECE_BYTES", 2**14)
    shape = (7, 5, 7 if chunks == (7, 5, 3) else 1100)
    x = (99 * random(shape, complex if "c" in dtype else float)).astype(dtype, order)
    np.save(tmp_path / "x.npy", x)
    lazy = mg.load(tmp_path / "x.npy", chunks=chunks)
    assert lazy.dtype == x.dtype.newbyteorder("=")
    mg.save(tmp_path / "y.npy", lazy)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x)


def claiming(shape, descr="<f8"):
    file = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a .npy"),
        (b"1 2\n3 4\n", "not a .npy"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "not a .npy"),
        (claiming((2,), "|O") + bytes(16), "unpickled"),
        (claiming((2,), "<U2") + bytes(16), "not numbers"),
        (claiming((9, 9)) + bytes(640), "648 bytes, but 640 follow; it is truncated"),
        (claiming((10**9, 10**9)), "64 TiB"),
        (claiming((0, 10**18)), "64 TiB"),
        (claiming((-1, -1)) + bytes(8), "claims shape"),
    ],
)
def test_pickles_truncated_and_foreign_files_are_refused(tmp_path, data, message):
    (tmp_path / "a.npy").write_bytes(data)
    with pytest.raises(mg.FormatError, match=rf"a\.npy.*{message}"):
        mg.load(tmp_path / "a.npy")


def test_a_large_stack_is_cut_between_its_matrices(no_cluster, tmp_path):
    for order in (False, True):
        path = tmp_path / f"{order}.npy"
        np.lib.format.open_memmap(path, "w+", float, (10**6, 9, 9), order)
        assert mg.load(path).chunksize == (2**17, 9, 9)


def test_of_two_arrays_in_one_file_the_first_is_read_with_a_warning(no_cluster, tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.eye(2))
        np.save(file, np.ones(3))
    with pytest.warns(UserWarning, match="the rest is not read"):
        assert (mg.to_numpy(mg.load(tmp_path / "a.npy")) == np.eye(2)).all()
