"""Lazy work as the scheduler follows it for the monitor."""

import gc
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest

import multigpu as mg
from multigpu.batched.expm import NOMINAL_PRODUCTS
from multigpu.runtime.execution.supervisor import readings
from tests.runtime.interrupts import interrupted_when
from tests.support import eventually, random, solves, stored_keys

FLOPS = NOMINAL_PRODUCTS * 2 * 3**3
"""Of one matrix below."""


@pytest.fixture
def jobs(team):
    """A function that lists the jobs that have begun during the test."""

    def every():
        return team.client.run_on_scheduler(readings, team.client.id)[1]

    earlier = {job["id"] for job in every()}
    return lambda: [job for job in every() if job["id"] not in earlier]


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "open"
    (tmp_path / "open").touch()


def gated(gate):
    """The exponentials of 10 matrices in uneven chunks, of which the first waits for `gate`."""

    def wait(x):
        while len(x) == 7 and not gate.exists():
            time.sleep(0.01)
        return x

    stack = da.zeros((10, 3, 3), chunks=((7, 1, 2), 3, 3))
    return mg.expm(stack.map_blocks(wait, meta=np.empty((0, 0, 0))))


def states(jobs):
    return [job["state"] for job in jobs()]


def has_begun(jobs):
    return any(job["share"] and job["state"] == "running" for job in jobs())


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.compute(),
        lambda x: (2 * x).sum(axis=(1, 2)).max().compute(),
        lambda x: dask.compute(x[:, 0], x[:, 1]),
        lambda x: x.persist().sum().compute(),
        mg.to_numpy,
    ],
    ids=["alone", "fused", "shared", "persisted", "to_numpy"],
)
def test_one_job_rises_to_done_by_the_flops_of_its_tasks(jobs, gate, use):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(use, gated(gate))
        began = eventually(lambda: has_begun(jobs))
        (during,) = jobs()
        gate.touch()
    result.result()
    assert began and round(during["share"], 9) in (0.1, 0.2, 0.3)
    assert during["flops"] == pytest.approx(during["share"] * 10 * FLOPS)
    (job,) = jobs()
    assert (job["id"], job["name"], job["state"]) == (during["id"], "expm", "done")
    assert (job["share"], job["flops"]) == (1, 10 * FLOPS)
    assert bool(job["operation"]) == (use is mg.to_numpy)


def test_only_the_chunks_that_are_computed_count(jobs):
    result = mg.expm(da.zeros((10, 3, 3), chunks=((7, 1, 2), 3, 3)))
    for _ in range(2):
        result[8:].compute()
    kept = result.persist()
    assert eventually(lambda: states(jobs) == ["done"] * 3)
    kept.sum().compute()
    assert solves()
    mg.expm(mg.expm(kept)).compute()
    assert [job["flops"] / FLOPS for job in jobs()] == [2, 2, 10, 20]


@pytest.mark.parametrize("chunks", [(2, 8), (2, 4)], ids=["whole systems", "cut systems"])
def test_a_failure_is_told_with_its_message(jobs, chunks):
    b = da.from_array(random((4, 8)), chunks=chunks)
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.solve_tridiagonal(0, 0, 0, b[:2]).compute()
    (job,) = jobs()
    assert (job["name"], job["state"]) == ("solve_tridiagonal", "failed")
    assert job["error"] == f"SingularMatrixError: {caught.value}"


@pytest.mark.parametrize(
    "use", [da.Array.compute, lambda x: x.persist().sum().compute(), mg.to_numpy]
)
def test_cancel_stops_it_and_it_can_run_again(team, jobs, gate, use):
    panel = mg.monitor()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(use, gated(gate))
        assert eventually(lambda: has_begun(jobs) and not panel._cancel.disabled)
        panel._cancel.click()
        stopped = eventually(lambda: result.done() and states(jobs) == ["cancelled"])
        gate.touch()
    panel.close()
    assert stopped and isinstance(result.exception(), mg.CancelledError)
    assert mg.to_numpy(gated(gate)).sum() == 30


def test_an_interrupt_ends_it_quietly(team, jobs, gate, caplog):
    gc.collect()
    with pytest.raises(KeyboardInterrupt), interrupted_when(lambda: has_begun(jobs)):
        gated(gate).compute()
    assert eventually(lambda: states(jobs) == ["cancelled"])
    gate.touch()
    assert eventually(lambda: not stored_keys(team))
    gc.collect()  # asyncio logs a task's error as it frees the task.
    assert not [r for r in caplog.records if r.name == "asyncio" and r.levelno >= logging.ERROR]


def test_loading_and_saving_are_jobs_too(jobs, tmp_path):
    np.save(tmp_path / "a.npy", random((4, 3, 3)))
    mg.save(tmp_path / "e.zarr", mg.expm(mg.load(tmp_path / "a.npy", chunks=(2, 3, 3))))
    assert [(job["name"], job["state"]) for job in jobs()] == [("expm, load, save", "done")]
