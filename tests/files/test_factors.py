import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import multigpu as mg
from multigpu.dense.factorizations.householder import Reflections
from multigpu.dense.factorizations.tsqr import Tree
from multigpu.dense.run import Output
from tests.support import adjoint, backward_error, definite, eps, is_near, random

FIXTURES = Path(__file__).parent / "format-1"
B = np.array([1.0, 2, 3])
STORED = {
    "cholesky": (mg.Cholesky, [[4, 2j, 0], [-2j, 5, 2], [0, 2, 10]]),
    "lu": (mg.LU, [[1, 2, 0], [2, 1, 3], [4, 0, 2]]),
    "qr": (mg.QR, np.array([[3, 1], [4, 2], [0, 5]], np.float32)),
    "ldl": (mg.LDL, [[0, 2, 1], [2, 0, 3], [1, 3, 1]]),
}


@pytest.fixture
def again(tmp_path):
    def save_and_load(factor, block=None):
        mg.save(tmp_path / "f.zarr", factor, overwrite=True)
        loaded = mg.load(tmp_path / "f.zarr", block=block)
        assert (type(loaded), loaded.shape, loaded.dtype) == (
            type(factor),
            factor.shape,
            factor.dtype,
        )
        return loaded

    return save_and_load


def same(x, y):
    return np.array_equal(mg.to_numpy(x), mg.to_numpy(y))


def solves(f, a, b):
    return backward_error(a, f.solve(b), b) < len(a) * eps(f.dtype)


def test_cholesky(place, again):
    a, b = definite(13, np.complex64), random((13, 2), np.complex64)
    f = mg.Cholesky(place.put(a), block=4)
    g = again(f, 5)
    assert same(g.L, f.L) and g.logdet() == f.logdet()
    assert solves(g, a, place.put(b))


@pytest.mark.parametrize("shape", [(13, 13), (13, 7), (7, 13)])
def test_lu(place, again, shape):
    a = random(shape, complex)
    f = mg.LU(place.put(a), block=4)
    g = again(f, 3)
    assert same(g.L, f.L) and same(g.U, f.U) and same(g.perm, f.perm)
    if shape == (13, 13):
        assert solves(g, a, place.put(a[0]))
        assert backward_error(adjoint(a), g.solve(a[0], trans="C"), a[0]) < 13 * eps(float)
        assert g.slogdet() == f.slogdet()
        assert g.rcond() == pytest.approx(f.rcond())


@pytest.mark.parametrize(("shape", "form"), [((13, 7), Reflections), ((64, 3), Tree)])
def test_qr(place, again, shape, form):
    a, b = random(shape, complex), random(shape[0])
    f = mg.QR(place.put(a, (16, 7)), block=4)
    assert f._run("extract", lambda grid, state: Output(note=type(state))).note is form
    g = again(f, 3)
    assert same(g.Q, f.Q) and same(g.R, f.R)
    assert is_near(g.solve(place.put(b)), np.linalg.lstsq(a, b)[0], complex)
    assert is_near(g.apply_q(g.R), a, complex)


@pytest.mark.parametrize(("block", "hermitian"), [(4, True), (4, False), (None, True)])
def test_ldl(place, again, block, hermitian):
    a = random((12, 12), complex)
    a += adjoint(a) if hermitian else a.T
    f = mg.LDL(place.put(a), hermitian=hermitian, block=block)
    g = again(f, 5)
    assert bool(f._summary) == (f._lu is None) == bool(block)
    assert solves(g, a, place.put(a[0]))
    np.testing.assert_allclose(g.slogdet(), np.linalg.slogdet(a), 1e-12)
    if hermitian:
        negative = (np.linalg.eigvalsh(a) < 0).sum()
        assert g.inertia == (12 - negative, negative, 0)
    else:
        with pytest.raises(ValueError, match="no inertia"):
            g.inertia  # noqa: B018


@pytest.mark.parametrize("kind", [mg.Cholesky, mg.LU, mg.QR, mg.LDL])
def test_every_dtype_and_size_survives_a_second_saving(no_cluster, again, kind, dtype):
    for n in (0, 1, 6):
        a = definite(n, dtype) * dtype.type(1e20)
        with again(again(kind(a))) as f:
            assert is_near(f.solve(a), np.eye(n), dtype)
            assert f"shape ({n}, {n})" in repr(f)
        with pytest.raises(ValueError, match="closed"):
            again(f)


def test_a_wide_qr_and_its_checks(no_cluster, again):
    f = again(mg.QR(a := random((3, 5))))
    assert is_near(f.apply_q(a.T, side="right"), f.R.T, float)
    with pytest.raises(ValueError, match="c holds nan at row 1"):
        f.apply_q([0, np.nan, 0])


@pytest.mark.parametrize("kind", [mg.Cholesky, mg.LU, mg.QR, mg.LDL])
def test_a_bad_matrix_is_still_noticed(no_cluster, again, kind):
    with pytest.warns(mg.IllConditionedWarning):
        again(kind(np.diag(np.geomspace(1e9, 1e-9, 13))), 4).solve(np.ones(13))
    if kind is not mg.Cholesky:
        with pytest.raises(mg.SingularMatrixError, match="pivot 3"):
            again(kind(np.diag([1, 2, 3, 0, 5])), 2).solve(np.ones(5))


def test_a_factor_moves_between_a_cluster_and_this_process(backend, tmp_path):
    a = random((20, 20))
    with mg.start(1, backend=backend):
        mg.save(tmp_path / "f.zarr", mg.LU(mg.asarray(a), block=6))
    f = mg.load(tmp_path / "f.zarr")
    assert isinstance(f.U, np.ndarray) and solves(f, a, a[0])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STORED)
def test_every_format_opens_for_ever(place, name, version):
    """Never write these folders again."""
    kind, a = STORED[name]
    with mg.load(FIXTURES.with_name(f"format-{version}") / f"{name}.zarr", block=2) as f:
        assert type(f) is kind
        assert is_near(f.solve(place.put(B)), np.linalg.lstsq(a, B)[0], f.dtype)
        if kind is mg.LDL:
            assert f.inertia == (1, 2, 0)
        if place.cluster and kind is not mg.QR:
            assert len(f._held()) == min(2, len(place.cluster.devices))


def test_zarr_alone_reads_the_factors():
    group = zarr.open_group(FIXTURES / "lu.zarr", mode="r")
    a = np.array(STORED["lu"][1])
    assert is_near(group["L"][:] @ group["U"][:], a[group["perm"][:]], float)
    assert (group["norm"][()], group.attrs["multigpu"]["format"]) == (7, 1)


def describe(path, **changes):
    fields = json.loads((path / "zarr.json").read_text())
    fields["attributes"]["multigpu"] |= changes
    (path / "zarr.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: describe(path, format=3), "version 3.*upgrade"),
        (lambda path: describe(path, kind="SVD"), "'kind' is damaged"),
        (lambda path: describe(path, dtype="float32"), "'A' is damaged"),
        (lambda path: describe(path, inertia=[3, 1, 0]), "'inertia' is damaged"),
        (lambda path: shutil.rmtree(path / "U"), "U: it has no zarr.json"),
        (lambda path: (path / "zarr.json").unlink(), "unfinished"),
        (lambda path: (path / "L" / "c.0.0").unlink(), "missing"),
        (lambda path: mg.save(path / "p.zarr", [0, 0, 1]), "'perm' is damaged"),
    ],
)
def test_damage_is_refused(no_cluster, tmp_path, damage, message):
    damage(path := shutil.copytree(FIXTURES / "ldl.zarr", tmp_path / "f.zarr"))
    if (path / "p.zarr").exists():
        (path / "p.zarr" / "c.0").replace(path / "perm" / "c.0")
    with pytest.raises(mg.FormatError, match=message):
        mg.load(path)
