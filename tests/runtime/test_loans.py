"""Large arrays between a client and its workers: by loan on one host, and else through Dask."""

import os
import resource
import socket
import stat
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.backend import staging
from multigpu.backend.select import CPU, backend_of
from multigpu.runtime.data import lending, loans
from multigpu.runtime.data.loans import Loan
from tests.support import backward_error, definite, eps, random

FORMS = {
    "row-major": lambda x: x,
    "column-major": np.asfortranarray,
    "strided": lambda x: x[::-1, 1::2],
    "big-endian": lambda x: x.astype(">f8"),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "three axes": lambda x: x.reshape(30, -1, 7).transpose(1, 2, 0),
    "flat": np.ravel,
}


@pytest.fixture
def small_slots(monkeypatch):
    """Pieces of 64 bytes, so that a small array goes round the ring several times."""
    monkeypatch.setattr(staging, "piece_bytes", lambda nbytes: 64)


@pytest.fixture(params=["near", "far"])
def distance(request, cluster, monkeypatch):
    cluster.devices  # noqa: B018
    team = cluster._workers
    assert team.near == set(team.known)
    if request.param == "far":
        monkeypatch.setattr(team, "near", set())
    return request.param


@pytest.mark.parametrize("form", FORMS)
def test_a_region_is_read_in_any_layout(here, small_slots, form):
    x, backend = FORMS[form](random((30, 14))), backend_of(here.xp.ones(1))
    loan, region = Loan.of(x), (slice(1, None),) * x.ndim
    assert np.array_equal(mg.to_numpy(loan.read(backend)), x)
    assert np.array_equal(mg.to_numpy(loan[region].read(backend)), x[region])
    loan.end()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_region_is_written_and_nothing_else(here, small_slots, monkeypatch, order):
    monkeypatch.setattr(loans, "_PACKED_BYTES", 1000)
    out, x = np.zeros((30, 20)), np.asarray(random((25, 11)), order=order)
    (loan := Loan.of(out))[2:27, 5:16].write(here.xp.asarray(x))
    loan.end()
    assert np.array_equal(out[2:27, 5:16], x) and np.count_nonzero(out) == x.size


def test_an_array_that_was_returned_cannot_be_read_and_the_link_recovers(small_slots):
    returned, x = Loan.of(np.ones(1000)), random(1000)
    returned.end()
    with pytest.raises(mg.WorkerLostError, match="send it again"):
        returned.read(CPU)
    loan = Loan.of(x)
    assert np.array_equal(loan.read(CPU), x)
    loan.end()


def test_a_failed_copy_is_an_error():
    loan = Loan.of(np.broadcast_to(0.0, 9))
    with pytest.raises(RuntimeError, match="read-only"):
        loan.write(np.ones(9))
    loan.end()


def test_the_slots_have_no_name_and_are_the_user_s_alone():
    before = set(Path("/dev/shm").iterdir())
    (loan := Loan.of(np.ones(9))).read(CPU)
    loan.end()
    links = [x for x in Path("/proc/self/fd").iterdir() if "multigpu-slots" in str(x.resolve())]
    assert links and all(str(link.readlink()).startswith("/memfd:") for link in links)
    assert {stat.S_IMODE(link.stat().st_mode) for link in links} == {0o600}
    assert set(Path("/dev/shm").iterdir()) <= before and loan.address.startswith("\0")
    loans.close_links()
    assert loans.shared_bytes() == 0


def test_neither_end_talks_to_another_user(monkeypatch):
    address, other = lending.lender().address, os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert not loans.is_near.__wrapped__(address)
    with lending.new_socket() as peer:
        peer.settimeout(10)
        peer.connect(address)
        assert peer.recv(1, socket.MSG_PEEK) == b""


def test_a_process_that_cannot_make_slots_is_not_near():
    address, limits = lending.lender().address, resource.getrlimit(resource.RLIMIT_FSIZE)
    assert loans.is_near.__wrapped__(address)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, limits[1]))
    try:
        assert not loans.is_near.__wrapped__(address)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_large_arrays_go_and_come(cluster, distance):
    x = random((1200, 900))
    for given, chunks in ((x, "auto"), (x.T, (500, 700)), (x.astype(">c8"), -1)):
        assert np.array_equal(mg.to_numpy(mg.asarray(given, chunks=chunks)), given)
    assert not lending.lender().lent


def test_large_operands_need_no_asarray(cluster, distance):
    a, b = definite(760), random(760)
    assert backward_error(a, mg.solve(a, mg.asarray(b)), b) < 760 * eps(float)
    m = scipy.sparse.diags_array([1.0, 2.0], offsets=[0, 1], shape=(400_000, 400_000))
    assert np.array_equal(mg.to_numpy(mg.sparse.asarray(m) @ np.ones(400_000)), m.sum(axis=1))


def test_a_near_array_does_not_pass_through_dask(cluster, monkeypatch):
    x = random((1200, 900))
    for name in ("scatter", "gather"):
        monkeypatch.setattr(cluster.client, name, None)
    assert np.array_equal(mg.to_numpy(mg.asarray(x)), x)
    assert any(worker["host_memory"]["shared"] for worker in cluster.snapshot()["workers"])


def test_a_chunk_of_another_dtype_than_declared_is_converted(cluster):
    x = da.arange(300_000, chunks=100_000).map_blocks(lambda x: x.astype("i4"), dtype=float)
    assert np.array_equal(mg.to_numpy(x), np.arange(300_000.0))
