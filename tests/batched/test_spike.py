"""Tridiagonal systems that Dask's chunks cut."""

import numpy as np
import pytest

import multigpu as mg
from tests.batched.bands import backward_error, solve, systems
from tests.support import eps, random


@pytest.mark.parametrize("dominant", [True, False])
@pytest.mark.parametrize("periodic", [False, True])
def test_the_chunks_are_kept(lazy, dtype, dominant, periodic):
    operands, chunks = systems((3, 60, 4), dtype, dominant), ((3,), (1, 2, 30, 27), (4,))
    x = mg.solve_tridiagonal(*(lazy.put(v, chunks) for v in operands), axis=1, periodic=periodic)
    assert (x.chunks, mg.to_numpy(x).dtype) == (chunks, dtype)
    assert backward_error(*operands, x, axis=1, periodic=periodic) < 16 * eps(dtype)


@pytest.mark.parametrize("diagonal", [0, 1e-9])
@pytest.mark.parametrize("chunks", [1, 3, 5])
def test_every_piece_is_singular_but_the_whole_is_not(lazy, diagonal, chunks):
    b = random((2, 10))
    x = solve(lazy, 1, diagonal, 1, b, chunks=(2, chunks))
    assert backward_error(1, diagonal, 1, b, x) < 16 * eps(float)


def test_long_pieces_of_a_barely_dominant_system(lazy):
    b = random(30_000)
    for d in (2, 1.999):
        x = solve(lazy, -1, d, -1, b, chunks=7000)
        assert backward_error(-1, d, -1, b, x) < 64 * eps(float)


@pytest.mark.parametrize("row", [0, 4, 6, 7, 11])
@pytest.mark.parametrize("kind", ["row", "column"])
def test_a_singular_whole_raises_or_is_nan(lazy, row, kind):
    dl, d, du, b = systems((4, 12))
    d[3, row] = 0
    if kind == "row":
        dl[3, row] = du[3, row] = 0
    else:
        dl[3, (row + 1) % 12] = du[3, row - 1] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        solve(lazy, dl, d, du, b, chunks=(2, 4))
    assert caught.value.batch_index == (3,)
    assert kind == "row" or caught.value.index in (row, row + 1)
    x = solve(lazy, dl, d, du, b, chunks=(2, 4), on_singular="nan")
    assert np.isnan(x[3]).all()
    assert backward_error(dl[:3], d[:3], du[:3], b[:3], x[:3]) < 16 * eps(float)


@pytest.mark.parametrize("n", [12, 1000, 6000])
def test_laplacians_with_a_null_space_are_singular(lazy, n):
    b, free_ends = random(n), np.r_[1, np.full(n - 2, 2), 1]
    with pytest.raises(mg.SingularMatrixError):
        solve(lazy, -0.3, 0.3 * free_ends, -0.3, b, chunks=n // 3)
    with pytest.raises(mg.SingularMatrixError):
        solve(lazy, -0.3, 0.6, -0.3, b, chunks=n // 3, periodic=True)


def test_nan_in_one_piece_spoils_its_whole_system_and_no_other(lazy):
    operands = systems((6, 12))
    for i, operand in enumerate(operands):
        operand[i, 3 * i + 1] = (np.nan, np.inf)[i % 2]
    x = solve(lazy, *operands, chunks=(6, 4))
    assert np.isnan(x[:4]).all()
    assert backward_error(*(v[4:] for v in (*operands, x))) < 16 * eps(float)


def test_an_adi_step_moves_only_interface_rows(team):
    def moved():
        counts = team.client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return sum(counts.values())

    field = random((1600, 500))
    u = mg.asarray(field)
    before = moved()
    half = mg.solve_tridiagonal(-1, 3, -1, u, axis=0).persist()
    whole = mg.solve_tridiagonal(-1, 3, -1, half, axis=1).persist()
    whole.sum().persist().map_blocks(mg.to_numpy, meta=np.array(0.0)).compute()
    assert 0 < moved() - before < field.nbytes / 20
    assert backward_error(-1, 3, -1, field, half, axis=0) < 16 * eps(float)
    assert backward_error(-1, 3, -1, half, whole, axis=1) < 16 * eps(float)
