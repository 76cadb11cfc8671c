import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from tests.support import backward_error, random

A = scipy.sparse.diags_array([-1, 3, -1], offsets=[-1, 0, 1], shape=(40, 40), dtype=np.int8)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.npz", "--method cg --preconditioner ic0"),
        ("a.mtx", "b.csv --method gmres --preconditioner ilu0"),
        ("a.npy", "b.csv --method bicgstab"),
        ("a.npz", "--method minres --preconditioner amg"),
    ],
)
def test_krylov_methods(command, name, flags):
    mg.save(name, A.toarray() if name == "a.npy" else A)
    mg.save("b.csv", random(40))
    report = json.loads(command("solve", name, flags, "--rtol 1e-6 -o x.npy --json")[1])
    x, b = np.load("x.npy").ravel(), random(40) if "b.csv" in flags else A @ np.ones(40)
    residual = np.linalg.norm(b - A @ x) / np.linalg.norm(b)
    assert residual <= 1e-6 and (report["iterations"] < 6) == ("preconditioner" in flags)
    assert report["residual"] == pytest.approx(residual, abs=1e-14)
    assert report["backward_error"] == pytest.approx(backward_error(A.toarray(), x, b), abs=1e-14)


def test_several_right_hand_sides_report_the_worst(command):
    mg.save("a.npz", A)
    np.save("b.npy", b := random((40, 2)) * [1, 1e-9])
    report = json.loads(command("solve a.npz b.npy --method minres -o x.npy --json")[1])
    errors = [
        backward_error(A.toarray(), *pair) for pair in zip(np.load("x.npy").T, b.T, strict=True)
    ]
    assert report["backward_error"] == pytest.approx(max(errors), abs=1e-14) and max(errors) < 1e-8


def test_errors(command):
    mg.save("a.npz", A)
    for flags, expected, message in [
        ("--method cg --maxiter 2", 1, "raise maxiter"),
        ("--method cg --rtol nan", 2, "rtol must be"),
        ("--method cg --assume-a pos", 2, "--assume-a needs --method dense"),
        ("--rtol 1e-3", 2, "--rtol needs --method cg"),
    ]:
        status, out, err = command("solve a.npz -o x.npy", flags)
        assert (status, out, err.count("\n"), Path("x.npy").exists()) == (expected, "", 1, False)
        assert message in err
