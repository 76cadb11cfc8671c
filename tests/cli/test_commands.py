import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.linalg

from multigpu.cli.main import main
from tests.support import eps, random


@pytest.fixture
def solve(cluster, tmp_path, monkeypatch, capsys):
    """Runs the command on the shared cluster, in a folder that has a.mtx."""
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("a.mtx", random((20, 20)))

    def run(*arguments):
        status = main(["solve", *arguments, "--scheduler", cluster.client.scheduler.address])
        return status, *capsys.readouterr()

    return run


def test_demo(backend):
    command = [sys.executable, "-m", "multigpu", "demo", "--backend", backend, "--workers", "2"]
    lines = subprocess.check_output(command, text=True).splitlines()
    residuals = [float(line.split()[1]) for line in lines if "residual" in line]
    assert len(residuals) == 3
    assert all(0 < residual < 1e-12 for residual in residuals)
    shares = [line for line in lines if "shares" in line]
    assert all("worker 1" in line and " 0%" not in line for line in shares)


def test_without_b_the_solution_is_all_ones(solve):
    status, out, _ = solve("a.mtx", "-o", "x.npy", "--block", "4")
    assert status == 0
    assert 0 < float(out.split("backward error")[1].split()[0]) < 20 * eps(float)
    np.testing.assert_allclose(np.load("x.npy"), np.ones(20), 1e-12)


def test_with_b_as_json(solve):
    np.save("b.npy", random((20, 3), complex))
    status, out, _ = solve("a.mtx", "-o", "x.npy", "b.npy", "--json")
    assert (status, json.loads(out)["right_hand_sides"]) == (0, 3)
    np.testing.assert_allclose(random((20, 20)) @ np.load("x.npy"), np.load("b.npy"), atol=1e-12)


def test_nothing_is_replaced_without_overwrite(solve, tmp_path):
    (tmp_path / "x.npy").write_text("precious")
    status, _, err = solve("a.mtx", "-o", "x.npy")
    assert (status, (tmp_path / "x.npy").read_text()) == (2, "precious")
    assert "--overwrite" in err
    assert solve("a.mtx", "-o", "x.npy", "--overwrite")[0] == 0
    assert np.load("x.npy").shape == (20,)


def test_errors_are_one_line_with_a_status(solve):
    np.save("zero.npy", np.zeros((3, 3)))
    np.save("nan.npy", np.full((1, 1), np.nan))
    np.save("tall.npy", np.ones((3, 2)))
    for arguments, expected, message in [
        (["zero.npy"], 1, "singular"),
        (["a.mtx", "--assume-a", "pos"], 1, "not positive definite"),
        (["nan.npy"], 2, "row 0, column 0"),
        (["tall.npy"], 2, "(3, 2)"),
        (["a.mtx", "zero.npy"], 2, "(20, 20) and (3, 3)"),
        (["absent.mtx"], 2, "absent.mtx"),
        (["a.mtx", "-o", "x.xlsx"], 2, ".npy"),
        (["a.mtx", "-o", "nowhere/x.npy"], 2, "nowhere"),
    ]:
        status, out, err = solve(*arguments)
        assert (status, out, err.count("\n")) == (expected, "", 1)
        assert message in err


def test_ill_conditioning_is_reported(solve):
    np.save("hilbert.npy", scipy.linalg.hilbert(16))
    status, out, err = solve("hilbert.npy", "--json")
    assert (status, json.loads(out)["ill_conditioned"]) == (0, True)
    assert "singular to working precision" in err


def test_a_public_matrix(solve, public_matrix):
    _, out, _ = solve(str(public_matrix("west0479")), "--json")
    assert json.loads(out)["backward_error"] < 479 * eps(float)


def test_pos_reads_the_lower_triangle_for_b_and_the_error_too(solve):
    np.save("lower.npy", [[4, np.nan], [2, 3]])
    _, out, _ = solve("lower.npy", "--assume-a", "pos", "-o", "x.npy", "--json")
    assert json.loads(out)["backward_error"] < 2 * eps(float)
    np.testing.assert_allclose(np.load("x.npy"), 1, 1e-15)
