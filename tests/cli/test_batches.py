import json
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from multigpu.backend.select import CPU
from multigpu.cli import progress, residuals
from tests.support import eps, random, relative_error


def test_expm_of_a_stack_counts_what_is_not_finite(command, monkeypatch):
    a = random((4, 8, 3, 3), np.float32)
    a[1, 2, 0, 0], a[3, 7] = np.nan, 1000
    np.save("a.npy", np.asfortranarray(a))
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    status, out, err = command("expm a.npy -o x.npy --chunk-size 300 --json")
    report, x = json.loads(out), np.load("x.npy")
    assert (status, report["not_finite"], report["chunks"], x.dtype) == (0, 2, 4, np.float32)
    assert "4 of 4 chunks" in err and "2 results of 32" in err
    assert relative_error(x[::2], scipy.linalg.expm(a[::2].astype(float))) < 1e-5


def test_expm_of_one_matrix_as_text(command):
    Path("a.txt").write_text("0 2\n0 0\n")
    assert command("expm a.txt -o x.csv")[0] == 0
    assert Path("x.csv").read_text() == "1.0,2.0\n0.0,1.0\n"


@pytest.mark.parametrize("periodic", [False, True])
def test_tridiagonal_with_diagonals_of_every_kind(command, periodic):
    d, du, b = random((6, 8)), random(6 - (not periodic)), random((6, 8), complex)
    mg.save("d.zarr", mg.asarray(d, chunks=2))
    mg.save("du.csv", du)
    np.save("b.npy", b)
    line = "tridiagonal -5e-1 d.zarr du.csv b.npy --axis 0 -o x.zarr --chunk-size 200 --json"
    report = json.loads(command(line, "--periodic" * periodic)[1])
    assert 0 < report["backward_error"] < 16 * eps(float) and report["chunks"] == 2
    x = mg.to_numpy(mg.load("x.zarr"))
    for j in range(8):
        a = np.diag(d[:, j]) + np.diag(du[:5], 1) - 0.5 * np.eye(6, k=-1)
        a[0, -1], a[-1, 0] = (-0.5, du[-1]) if periodic else (0, 0)
        np.testing.assert_allclose(a @ x[:, j], b[:, j], atol=1e-12)


def test_the_residual_of_tridiagonal_systems_can_fail():
    dl, d, du, b = np.array([[np.nan, 1, 1], [4, 4, 4], [1, 1, np.nan], [6, 12, 14]])

    def notes(x):
        return residuals.of_tridiagonal(-1, False, CPU, (), np.array(x), dl, d, du, b)

    assert notes([1.0, 2, 3]) == {"backward_error": 0, "not_finite": 0}
    assert notes([[1, 2, 3 + 2**-46], [np.nan] * 3]) == {
        "backward_error": pytest.approx(2**-44 / 32),
        "not_finite": 1,
    }
    with pytest.raises(np.linalg.LinAlgError, match=r"backward error is 1\.2e-07"):
        notes([1, 2, 3 + 1e-6])


def test_errors_are_one_line_and_leave_nothing(command, tmp_path):
    np.save("a.npy", np.ones((2, 3, 3)))
    np.save("d.npy", [[1, 1], [1, 0]])
    np.save("wide.npy", np.ones((2, 3)))
    mg.save("f.zarr", mg.LU([[1]]))
    before = sorted(tmp_path.iterdir())
    for line, expected, message in [
        ("expm wide.npy -o x.zarr", 2, "(2, 3)"),
        ("expm a.npy -o x.csv", 2, "use .npy or .zarr"),
        ("expm a.npy -o x.npy --resume", 2, "--resume needs"),
        ("expm a.npy -o f.zarr --resume", 2, "--overwrite"),
        ("expm f.zarr -o x.npy", 2, "saved LU factor"),
        ("tridiagonal 0 d.npy 0 wide.npy -o x.zarr", 2, "d (2, 2)"),
        ("tridiagonal 0 1 0 d.npy -o x.zarr --axis 2", 2, "axis 2"),
        ("tridiagonal 0 d.npy 0 d.npy -o x.zarr", 1, "system (1,) is singular"),
    ]:
        status, out, err = command(line)
        assert (status, out, err.count("\n")) == (expected, "", 1)
        assert message in err
    assert sorted(tmp_path.iterdir()) == before
    status, _, err = command("tridiagonal 0 d.npy 0 d.npy -o x.npy --on-singular nan")
    assert status == 0 and "1 solution of 2" in err


def test_a_system_that_has_decayed_to_nothing_does_not_fail_the_job(command):
    np.save("b.npy", np.array([[5, 6, 5], [1e-44] * 3], np.float32))
    assert command("tridiagonal 1 4 1 b.npy -o x.npy")[0] == 0
    np.testing.assert_allclose(np.load("x.npy"), [[1] * 3, [0] * 3], 1e-6, 1e-43)
