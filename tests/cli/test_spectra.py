import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import multigpu as mg
from multigpu.cli import eigh, inputs, svd
from tests.support import adjoint, definite, random

N = 12
A = random((N, N), complex) + adjoint(random((N, N), complex))
M = definite(N)


def report_of(command, *arguments):
    status, out, err = command(*arguments, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def saved(path, *names):
    if path.endswith(".npz"):
        with np.load(path) as file:
            return [file[name] for name in names]
    return [mg.to_numpy(mg.load(f"{path}/{name}")) for name in names]


@pytest.mark.parametrize(
    ("flags", "method", "choose"),
    [
        ("a.npy -k 2 --which largest --mass m.npz", "dense", lambda w: w[-2:]),
        ("a.npz --above -3e0 --at-most 2", "dense", lambda w: w[(w > -3) & (w <= 2)]),
        ("a.npz -k 3 --mass m.npz", "iterative", lambda w: w[:3]),
        ("lower.npy -k 1 --which magnitude --assume-a her", "iterative", lambda w: max(w, key=abs)),
        ("lower.npz -k 1 --assume-a her", "iterative", lambda w: w[:1]),
    ],
)
def test_eigh_finds_the_part_that_is_asked_for(command, flags, method, choose):
    for name, x in {"a": A, "m": M, "lower": np.where(np.tri(N), A, np.nan)}.items():
        np.save(name, x)
        mg.save(f"{name}.npz", scipy.sparse.csr_array(x))
    report = report_of(command, "eigh -o out.npz", flags)
    (w, v), m = saved("out.npz", "w", "v"), M if "--mass" in flags else np.eye(N)
    np.testing.assert_allclose(w, choose(scipy.linalg.eigvalsh(A, m)), 1e-10)
    np.testing.assert_allclose(A @ v, m @ v * w, atol=1e-6)
    assert (report["method"], report["count"], report["largest"]) == (method, len(w), w[-1])
    assert report["residual"] < 1e-8 and report["orthogonality"] < 1e-12


def test_a_sparse_file_stays_sparse_and_its_residual_is_the_true_one(command, monkeypatch):
    a = scipy.sparse.diags_array([-1, 4, -1], offsets=[-1, 0, 1], shape=(99, 99), dtype=np.int8)
    mg.save("a.mtx", a)
    monkeypatch.delattr(inputs, "dense")
    report = report_of(command, "eigh a.mtx -k 2 --rtol 1e-2 --preconditioner ic0 -o e.npz")
    w, v = saved("e.npz", "w", "v")
    assert report["residual"] == pytest.approx(np.linalg.norm(a @ v - v * w, axis=0).max() / 6)
    assert 1e-8 < report["residual"] <= 1e-2

    mg.save("b.npz", b := a.tocsr()[:70] * (1 + 1j))
    report = report_of(command, "svd b.npz -k 2 --rtol 1e-2 -o s.npz")
    u, s, vh = saved("s.npz", "u", "s", "vh")
    sides = b @ adjoint(vh) - u * s, b.conj().T @ u - adjoint(vh) * s
    worst = max(np.linalg.norm(side, axis=0).max() for side in sides)
    assert report["residual"] == pytest.approx(worst / s[0])
    assert 1e-8 < report["residual"] <= 1e-2


def test_a_group_is_kept_resumed_and_mended(command):
    np.save("a.npy", a := random((9, 5), np.complex64))
    first = report_of(command, line := "svd a.npy -o out.zarr --resume")
    assert report_of(command, line) == first
    for flags, message in [
        ("", "--overwrite"),
        ("-k 2 --values-only --resume", "-k and --values-only changed"),
    ]:
        status, _, err = command("svd a.npy -o out.zarr", flags)
        assert status == 2 and message in err
    shutil.rmtree("out.zarr/vh")
    status, _, err = command(line)
    assert status == 0 and "computed again" in err
    u, s, vh = saved("out.zarr", "u", "s", "vh")
    np.testing.assert_allclose((u * s) @ vh, a, atol=1e-5)
    with pytest.raises(mg.FormatError, match="load one of its arrays: s, u, vh"):
        mg.load("out.zarr")


def test_values_alone_are_printed_or_saved(command):
    Path("a.csv").write_text("0,3e300\n2e300,0\n0,0\n")
    assert command("svd a.csv -k 1 --values-only -o s.csv")[0] == 0
    np.testing.assert_allclose(mg.load("s.csv"), [[3e300]])
    np.save("d.npy", np.diag([2, -1]))
    assert command("eigh d.npy")[1].splitlines()[2:] == ["-1.0", "2.0"]
    assert report_of(command, "eigh d.npy --above 2")["values"] == []


def test_bad_input_is_refused_before_a_cluster_starts(command, monkeypatch):
    np.save("a.npy", A)
    np.save("tall.npy", A[:, :3])
    mg.save("a.npz", scipy.sparse.csr_array(A))
    for module in eigh, svd:
        monkeypatch.delattr(module, "cluster_for")
    for line, message in [
        ("eigh a.npz -k 13", "at most 12"),
        ("svd tall.npy -k 4", "at most 3"),
        ("eigh tall.npy", "square"),
        ("eigh a.npy --mass tall.npy", "tall.npy must hold one square"),
        ("eigh a.npy -o w.npy", "--values-only"),
        ("eigh a.npy -o a.npz", "--overwrite"),
        ("eigh a.npy --which largest", "needs -k"),
        ("eigh a.npy -k 2 --above 0", "neither -k"),
        ("eigh a.npy --above 1 --at-most 1", "less than"),
        ("eigh a.npy -k 2 --which magnitude --method dense", "neither --method dense"),
        ("eigh a.npz -k 2 --which largest --preconditioner ic0", "only with --which smallest"),
        ("svd a.npy -k 2 --rtol 1e-3", "--method iterative"),
        ("svd a.npz --method iterative", "needs -k"),
        ("svd a.npz -k 2 --rtol nan", "rtol must be"),
        ("svd a.npz -k 2 --block 4", "--method dense"),
    ]:
        status, out, err = command(line)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert message in err


def test_a_failure_leaves_the_old_output(command, monkeypatch):
    np.save("eye.npy", np.eye(N))
    np.save("symmetric.npy", A.real + 1j * A.real)
    mg.save("lower.mtx", scipy.sparse.tril(scipy.sparse.csr_array(A)))
    Path("out.npz").write_text("precious")
    monkeypatch.setattr(mg, "eigh", Mock(return_value=(np.full(N, 1.001), np.eye(N))))
    monkeypatch.setattr(mg, "svd", Mock(return_value=(np.eye(N) * 2, np.ones(N), np.eye(N) * 2)))
    for line, expected, message in [
        ("eigh eye.npy --mass symmetric.npy", 2, "symmetric.npy is not Hermitian"),
        ("eigh lower.mtx -k 1", 2, "--assume-a her"),
        ("eigh eye.npy", 1, "the residual is 1.0e-03"),
        ("svd eye.npy", 1, "orthogonality is 3.0e+00"),
    ]:
        status, out, err = command(line, "-o out.npz --overwrite")
        assert (status, out, Path("out.npz").read_text()) == (expected, "", "precious")
        assert message in err
