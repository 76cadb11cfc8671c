import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.io
import scipy.linalg

import multigpu as mg
from multigpu.cli.main import main
from multigpu.files.npy import NpyFile
from tests.support import adjoint, eps, random


@pytest.fixture
def solve(command):
    """In a folder that has a.mtx."""
    scipy.io.mmwrite("a.mtx", random((20, 20)))
    return partial(command, "solve")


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
        (["a.mtx", "--resume"], 2, ".zarr"),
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


@pytest.mark.parametrize(("kind", "precision"), [("sym", "full"), ("her", "mixed")])
def test_the_workers_read_one_triangle_of_a_file(solve, monkeypatch, kind, precision):
    a = random((9, 9), complex)
    a += a.T if kind == "sym" else adjoint(a)
    np.save("a.npy", np.where(np.tri(9), a, np.nan))
    Path("b.csv").write_text("1;2;3;4;5;6;7;8;9,5")
    monkeypatch.delattr(NpyFile, "read")  # so that the client cannot
    line = f"a.npy b.csv --assume-a {kind} --precision {precision} -o x.zarr --resume --json"
    report = json.loads(solve(line)[1])
    assert 0 < report["backward_error"] < 9 * eps(float)
    np.testing.assert_allclose(a @ mg.to_numpy(mg.load("x.zarr")), [*range(1, 9), 9.5], 1e-12)
    assert json.loads(solve(line)[1]) == report


def test_a_wrong_solution_is_not_written(solve):
    """Wilkinson's matrix is well conditioned, but partial pivoting doubles its last column."""
    a = 2 * np.eye(70) - np.tri(70)
    a[:, -1] = 1
    np.save("a.npy", a)
    np.save("b.npy", random(70))
    status, _, err = solve("a.npy b.npy -o x.npy")
    assert (status, Path("x.npy").exists()) == (1, False)
    assert "the backward error is" in err


def test_a_slip_in_the_flags_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["expm", "a.npy", "-o", "x.npy", "--chunk-size", "big"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "such as 64MiB" in line


@pytest.mark.parametrize(
    ("error", "line"),
    [(mg.MultiGPUError("no\nproof"), "no proof"), (KeyError("x"), "KeyError: 'x'")],
)
def test_any_failure_is_one_line(solve, monkeypatch, error, line):
    monkeypatch.setattr(mg, "solve", Mock(side_effect=error))
    assert solve("a.mtx") == (1, "", f"multigpu: {line}\n")


def test_b_may_be_replaced_by_its_solution(solve):
    np.save("b.npy", random(20))
    assert solve("a.mtx b.npy -o b.npy --overwrite")[0] == 0
    np.testing.assert_allclose(random((20, 20)) @ np.load("b.npy"), random(20), atol=1e-12)


def test_workers_need_not_share_the_disk(solve, cluster, tmp_path):
    def hide(folder):
        def hidden(real, path, *arguments, **options):
            return real(str(path).replace(folder, f"{folder}/absent"), *arguments, **options)

        os.open, os.access = partial(hidden, os.open), partial(hidden, os.access)

    def show():
        os.open, os.access = os.open.args[0], os.access.args[0]

    np.save("a.npy", random((5, 5)))
    cluster.client.run(hide, str(tmp_path.resolve()))
    try:
        status, _, err = solve("a.npy -o x.npy")
    finally:
        cluster.client.run(show)
    assert (status, err.count("passes through")) == (0, 2)
    np.testing.assert_allclose(np.load("x.npy"), np.ones(5), 1e-12)
