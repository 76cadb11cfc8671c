import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import multigpu as mg
from tests.support import random, with_singular_values


def test_small_singular_values_count_as_zero(command):
    np.save("a.npy", a := with_singular_values((9, 3), np.array([2, 1, 1e-6]), np.complex128))
    np.save("b.npy", b := random((9, 2)))
    status, out, err = command("lstsq a.npy b.npy --rcond 1e-3 -o x.npy --json")
    report, x = json.loads(out), np.load("x.npy")
    assert (status, report["rank"], report["right_hand_sides"]) == (0, 2, 2)
    assert "the rank is only 2 of 3" in err
    np.testing.assert_allclose(x, np.linalg.lstsq(a, b, 1e-3)[0], atol=1e-12)
    assert report["condition"] == pytest.approx(2)
    assert report["residual_norm"] == pytest.approx(np.linalg.norm(b - a @ x, axis=0).max())
    scales = 2 * (2 * np.linalg.norm(x, axis=0) + np.linalg.norm(b, axis=0))
    gradients = np.linalg.norm(a.conj().T @ (b - a @ x), axis=0)
    assert report["optimality"] == pytest.approx((gradients / scales).max(), rel=1e-5)


def test_a_row_of_text_is_one_right_hand_side(command):
    Path("a.csv").write_text("1,0\n1,1\n1,2\n")
    Path("b.csv").write_text("1,3,5\n")
    status, out, err = command("lstsq a.csv b.csv -o x.csv")
    assert (status, err) == (0, "") and "rank 2" in out
    np.testing.assert_allclose(mg.load("x.csv").ravel(), [1, 2])


def test_errors_save_nothing(command, monkeypatch):
    np.save("a.npy", np.eye(3, 2))
    np.save("b.npy", np.ones(3))
    np.save("short.npy", np.ones(2))
    monkeypatch.setattr(mg, "lstsq", Mock(return_value=(np.zeros(2), None, 2, np.ones(2))))
    for inputs, expected, message in [
        ("a.npy short.npy", 2, "(3, 2) and (2,)"),
        ("b.npy b.npy", 2, "one matrix"),
        ("a.npy b.npy", 1, "the optimality is"),
    ]:
        status, out, err = command("lstsq -o x.npy", inputs)
        assert (status, out, Path("x.npy").exists()) == (expected, "", False)
        assert message in err
