"""A loop that fails, dies, freezes, is interrupted or meets another never hangs the cluster."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import dask
import distributed
import numpy as np
import pytest

import multigpu as mg
from multigpu.notebook.page import body
from multigpu.notebook.watcher import Watcher
from multigpu.runtime.cluster.cluster import current_workers
from multigpu.runtime.execution.graph import GraphPlan
from multigpu.sparse.krylov.space import Space
from tests.runtime.interrupts import interrupted_when
from tests.sparse.matrices import poisson, residual
from tests.support import eventually, random


def solves(seed=0):
    m, b = poisson(6), random(36, seed=seed)
    return residual(m, mg.sparse.solve(mg.sparse.asarray(m), b, method="gmres").x, b) <= 1e-8


def endless():
    """A solve of millions of iterations. A longer chain would stagnate, which ends a solve."""
    a = mg.sparse.asarray(poisson(2000, 1))
    return partial(mg.sparse.solve, a, np.ones(2000), method="gmres", restart=2, maxiter=10**8)


def is_idle(cluster):
    return not any(
        cluster.client.run(lambda dask_worker: dask_worker.state.executing_count).values()
    )


def iteration(team):
    watcher = Watcher()
    watcher.update(team.metrics(), team.activity.operations())
    running = any(o.name == "gmres" and o.state == "running" for o in team.activity.operations())
    return watcher.curve[1].iterations[-1] if running and watcher.curve else 0, watcher


@contextmanager
def at_the_fifth_product(cluster, act):
    """Has the last worker call `act` in the middle of its next loop."""

    def install():
        multiply, calls = Space.multiply, []

        def sabotaged(*args, **options):
            calls.append(1)
            if len(calls) == 5:
                Space.multiply = multiply
                act()
            return multiply(*args, **options)

        Space.multiply = sabotaged
        return os.getpid()

    address = cluster.devices[-1]["address"]
    yield cluster.client.run(install, workers=[address])[address]


def test_the_error_of_one_rank_reaches_the_caller(team):
    def fail():
        raise ArithmeticError("only here")

    with at_the_fifth_product(team, fail), pytest.raises(ArithmeticError, match="only here"):
        endless()()
    assert eventually(lambda: is_idle(team))
    assert solves()


def test_a_rank_that_cannot_start_does_not_hold_the_others_for_ever(team, monkeypatch):
    a, event, loop = mg.sparse.asarray(poisson(6)), distributed.Event(), GraphPlan.loop
    last, blockers = team.devices[-1]["address"], []

    def after_blocking_a_worker(*args):
        handles = loop(*args)
        blockers.append(team.client.submit(event.wait, 60, workers=[last]))
        assert eventually(lambda: not is_idle(team))
        return handles

    with monkeypatch.context() as patch:
        patch.setattr(GraphPlan, "loop", after_blocking_a_worker)
        patch.setattr(current_workers().watchdog, "patience", 1)
        with pytest.raises(mg.WorkerLostError, match="busy with another task"):
            mg.sparse.solve(a, np.ones(36))
    event.set()
    assert solves()


def test_a_solve_shows_its_curve_and_stops_at_an_interrupt(cluster):
    solve, team, seen = endless(), current_workers(), []

    def has_advanced():
        if not seen:
            seen.extend(filter(None, iteration(team)[:1]))
        elif (latest := iteration(team))[0] > seen[0]:
            seen.extend(latest)
        return len(seen) > 1

    with interrupted_when(has_advanced, 60), pytest.raises(KeyboardInterrupt):
        solve()
    assert 0 < seen[0] < seen[1]
    assert f"gmres, iteration {seen[1]:,}" in body(seen[2])
    assert eventually(lambda: is_idle(cluster))
    assert solves()


def test_solves_from_several_threads_and_clients_at_once(team):
    def from_another_client():
        m, b = poisson(6), random(36)
        with mg.connect(team.client.scheduler.address, set_as_default=False):
            a = mg.sparse.asarray(m)
            theirs.set()
            ours.wait()
            return all(mg.sparse.solve(a, b).residuals[-1] <= 1e-8 for _ in range(4))

    theirs, ours, m, b = threading.Event(), threading.Event(), poisson(6), random(36)
    a = mg.sparse.asarray(m)
    with ThreadPoolExecutor(4) as pool:
        other = pool.submit(from_another_client)
        assert theirs.wait(60)
        ours.set()
        found = list(pool.map(lambda k: mg.sparse.solve(a, k * b).x, range(1, 7)))
        assert other.result()
    assert all(residual(m, x, k * b) <= 1e-8 for k, x in enumerate(found, start=1))


def test_a_long_solve_is_not_a_stall_but_a_frozen_rank_is(two):
    solve, team = endless(), current_workers()
    with pytest.raises(mg.ConvergenceError):
        solve(maxiter=8)  # compiles its kernels
    with mg.connect(two.client, stall_timeout=2):
        threading.Timer(4.5, team.activity.cancel).start()
        with pytest.raises(mg.CancelledError):
            solve()
    with mg.connect(two.client):
        assert solves()
    with at_the_fifth_product(two, lambda: os.kill(os.getpid(), signal.SIGSTOP)) as pid:
        try:
            with mg.connect(two.client, stall_timeout=2), pytest.raises(mg.WorkerLostError):
                solve()
        finally:
            os.kill(pid, signal.SIGCONT)
    with mg.connect(two.client):
        assert solves()


def test_a_solve_starts_again_when_a_rank_dies(two):
    pieces = [dask.delayed(lambda i: poisson(12)[i : i + 72])(i) for i in (0, 72)]
    a, b = mg.sparse.from_row_blocks(pieces), random(144)
    preconditioner, lost = mg.sparse.ic0(a), mg.sparse.asarray(poisson(500))
    with at_the_fifth_product(two, lambda: os.kill(os.getpid(), signal.SIGKILL)) as pid:
        s = mg.sparse.solve(a, b, preconditioner=preconditioner)
    assert residual(poisson(12), s.x, b) <= 1e-8
    two.client.wait_for_workers(2, timeout=60)
    assert pid not in two.client.run(os.getpid).values()
    assert residual(poisson(12), mg.sparse.solve(a, b).x, b) <= 1e-8
    with pytest.raises(mg.WorkerLostError):
        mg.sparse.solve(lost, np.ones(500**2))
    assert solves()
