import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import multigpu as mg
from multigpu.files import entry_lines
from tests.support import random

BANNER = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = BANNER + "% a comment\n2 2 3\n1 1 150.0\n2 1 -0.25\n2 2 3\n"


def read(tmp_path, data, name="a.mtx", **options):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    matrix = mg.load(tmp_path / name, **options)
    return (matrix.toarray() if scipy.sparse.issparse(matrix) else matrix).tolist()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.upper(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n  ").replace(" ", "\t"),
        CLEAN.replace("150.0", "+1.5D+02"),
        CLEAN.replace("-0.25", "-.25") + "% the end\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("comment", "caf\xe9").encode("latin-1"),
    ],
)
def test_the_same_matrix_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == [[150, 0], [-0.25, 3]]


def test_compressed(tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert read(tmp_path, packed, "a.mtx.gz") == [[150, 0], [-0.25, 3]]
    with pytest.raises(mg.FormatError, match="damaged"):
        read(tmp_path, packed[:-9], "a.mtx.gz")


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("array real general", "2 2\n1\n2\n3\n4", [[1, 3], [2, 4]]),
        ("array integer symmetric", "2 2\n1\n2\n3", [[1, 2], [2, 3]]),
        ("array real skew-symmetric", "2 2\n5", [[0, -5], [5, 0]]),
        ("array real skew-symmetric", "2 2\n0\n5\n-0.0", [[0, -5], [5, 0]]),
        ("array real skew-symmetric", "1 1", [[0]]),
        ("array integer skew-symmetric", "1 1\n0", [[0]]),
        ("array complex skew-symmetric", "1 1", [[0]]),
        ("coordinate real skew-symmetric", "2 2 2\n1 1 0\n2 1 5", [[0, -5], [5, 0]]),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1", [[1, 1], [1, 0]]),
        ("array unsigned-integer general", "1 1\n7", [[7]]),
        ("coordinate double general", "1 1 1\n1 1 0.5", [[0.5]]),
        ("coordinate real general", "1 2 0", [[0, 0]]),
        ("array real general", "0 0", []),
    ],
)
def test_every_form(tmp_path, kind, body, expected):
    text = f"%%MatrixMarket matrix {kind}\n{body}\n"
    assert read(tmp_path, text) == expected
    if "complex" not in kind and "0.5" not in body:
        assert read(tmp_path, text, exact=True) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1: expected a banner"),
        ("1 2\n3 4\n", "line 1: expected a banner"),
        (BANNER, "line 1: the file ends"),
        (CLEAN.replace("150.0", "150,5"), "line 4: .*'1 1 150,5'"),
        (CLEAN.replace("150.0", "150 7"), "line 4: expected 3 numbers"),
        (CLEAN.replace("real", "integer"), "line 4"),
        (CLEAN.replace("2 2 3\n1", "2 2 4\n1"), "line 3: .* 4 entries, but 3 follow"),
        (CLEAN + "1 2 1\n", "line 3: .* 3 entries, but 4 follow"),
        (CLEAN.replace("2 1 -", "3 1 -"), "line 5: .*out of bounds"),
        (CLEAN.replace("2 1 -", "0 1 -"), "line 5: .*out of bounds"),
        (CLEAN.replace("general", "symmetric").replace("1 1 1", "1 2 1"), "line 5: .*one triangle"),
        ("%%MatrixMarket matrix array real general\n99999999 99999999\n1\n", "line 2"),
    ],
)
def test_faults_are_named_with_their_line(tmp_path, data, message):
    with pytest.raises(mg.FormatError, match=rf"a\.mtx, {message}"):
        read(tmp_path, data)


def test_integers_of_any_size_are_exact(tmp_path):
    x = np.array([[10**5000 + 1, -3], [2**63, 0], [7, 8]], object)
    mg.save(tmp_path / "x.mtx.gz", x)
    assert (mg.load(tmp_path / "x.mtx.gz", exact=True) == x).all()
    with pytest.raises(mg.FormatError, match="line 3"):
        mg.load(tmp_path / "x.mtx.gz")
    listed = BANNER + "1 2 3\n1 1 9007199254740993.0\n1 2 1D+30\n1 2 1\n"
    assert read(tmp_path, listed, exact=True) == [[2**53 + 1, 10**30 + 1]]
    for text, message in [
        (CLEAN, "line 5: expected a whole number, not '-0.25'"),
        (CLEAN.replace("2 1 -0.25", "3 1 1"), "line 5: .*out of bounds"),
        (CLEAN.replace("150.0", "1e999999999"), "line 4"),
        (BANNER + "99999999 99999999 0", "line 2: a dense"),
    ]:
        with pytest.raises(mg.FormatError, match=message):
            read(tmp_path, text, exact=True)


def test_text_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("multigpu.files.text.most_text_bytes", lambda: 2**20)
    with pytest.raises(mg.FormatError, match="1,048,576 bytes"):
        read(tmp_path, gzip.compress(CLEAN.encode() + b" " * 2**22), "a.mtx.gz")


def test_only_a_written_infinity_is_one(tmp_path):
    (tmp_path / "a.mtx").write_text("%%MatrixMarket matrix array real general\n2 1\n-inf\n1e999\n")
    with pytest.raises(mg.FormatError, match=r"line 4: .*range"):
        mg.load(tmp_path / "a.mtx")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("kind", "body", "line"),
    [
        ("coordinate real skew-symmetric", "2 2 2\n2 1 5\n\n2 2 1", 5),
        ("coordinate pattern skew-symmetric", "2 2 1\n1 1", 3),
        ("array integer skew-symmetric", "2 2\n0\n5\n7", 5),
        ("coordinate complex skew-symmetric", "2 2 1\n1 1 0 1", 3),
        ("coordinate complex hermitian", "2 2 2\n2 1 1 2\n2 2 1 1e-300", 4),
        ("array complex hermitian", "2 2\n1 0\n2 3\n% last\n4 nan", 6),
    ],
)
def test_an_impossible_diagonal_is_refused(tmp_path, kind, body, line, exact):
    with pytest.raises(mg.FormatError, match=rf"line {line}: the diagonal of a {kind.split()[-1]}"):
        read(tmp_path, f"%%MatrixMarket matrix {kind}\n{body}", exact=exact and "x" not in kind)


@pytest.mark.parametrize(
    ("field", "value"),
    [("integer", -(2**63)), ("unsigned-integer", 1), ("unsigned-integer", 2**63)],
)
def test_a_mirrored_integer_does_not_wrap_around(tmp_path, field, value):
    text = f"%%MatrixMarket matrix array {field} skew-symmetric\n2 2\n{value}\n"
    assert read(tmp_path, text, exact=True) == [[0, -value], [value, 0]]
    with pytest.raises(mg.FormatError, match=r"line 3: the negative .* beyond the range"):
        read(tmp_path, text)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_what_scipy_writes_is_read_across_blocks(tmp_path, monkeypatch, form, symmetry):
    monkeypatch.setattr(entry_lines, "_BLOCK_BYTES", 100)
    a = random((9, 9), complex) * np.geomspace(1e-200, 1e200, 9)
    a += {"general": 0, "symmetric": a.T, "skew-symmetric": -a.T, "hermitian": a.T.conj()}[symmetry]
    scipy.io.mmwrite(path := tmp_path / "a.mtx", form(a), symmetry=symmetry)
    lines = path.read_text().splitlines()
    lines[20] = lines[20].replace(" ", "\N{NO-BREAK SPACE}") + "\n% a remark\n"
    assert read(tmp_path, "\n".join(lines)) == a.tolist()
    for ending in "e", "e-", ",5", " 1", ".1.", "-1", "\0", "e999":
        damaged = [*lines[:30], f"{lines[30].rpartition(' ')[0]} 2{ending}", *lines[31:]]
        with pytest.raises(mg.FormatError, match="line 33: "):
            read(tmp_path, "\n".join(damaged))


def test_a_symmetric_file_may_take_each_entry_from_either_triangle(tmp_path):
    text = "%%MatrixMarket matrix coordinate integer symmetric\n3 3 3\n1 2 4\n3 1 5\n1 2 1\n"
    assert read(tmp_path, text) == [[0, 5, 5], [5, 0, 0], [5, 0, 0]]
