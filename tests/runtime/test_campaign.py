"""Kills at seeded random moments, late workers, several callers at once, and a broken GPU."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import multigpu as mg
from benchmarks import faults
from benchmarks.fault_jobs import jobs, on_host
from tests.support import eventually, solves, start_empty, stored_keys


def test_a_short_campaign_of_kills(square):
    start_empty(square)
    cells = faults.tally(square, 4, ["LDL", "tridiagonal", "gmres", "save"])["cells"]
    assert int(cells[faults.RIGHT]) + int(cells[faults.LOST_AFTERWARDS]) == 4, cells
    assert eventually(lambda: not stored_keys(square)), stored_keys(square)


def test_a_campaign_that_checks_no_answer_fails(square, monkeypatch):
    monkeypatch.setattr(faults, "campaign", lambda *args: [("LU", faults.LOST_AFTERWARDS)])
    with pytest.raises(RuntimeError, match="no answer was checked"):
        faults.tally(square, 1)


def test_a_worker_that_joins_in_the_middle(backend, tmp_path):
    with mg.start(1, backend=backend) as cluster:
        known = jobs(tmp_path)
        work = [(known[name], known[name].placed()) for name in ("LDL", "cg")]
        cluster.client.cluster.scale(2)
        joined = False
        while not joined:
            joined = len(cluster.client.nthreads()) == 2
            assert all(job.is_right(on_host(job.call(*placed))) for job, placed in work)
        assert all(worker["totals"]["flops"] for worker in cluster.snapshot()["workers"])


def test_two_threads_and_two_clients_at_once(team, tmp_path):
    known, ready = jobs(tmp_path), threading.Barrier(3)

    def run(names, work):
        ready.wait(60)
        return [name for name in names if not known[name].is_right(on_host(work(name)))]

    program = (
        "import sys, multigpu as mg; from tests.support import solves\n"
        "with mg.connect(sys.argv[1]):\n"
        "    print(flush=True); input(); assert all(map(solves, range(4)))"
    )
    command = [sys.executable, "-c", program, team.client.scheduler.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as other, ThreadPoolExecutor(2) as pool:
        wrong = [
            pool.submit(run, names, lambda name: known[name].call(*known[name].placed()))
            for names in (["LU", "cg", "stack"], ["gmres", "Cholesky", "batched expm"])
        ]
        other.stdout.readline()
        ready.wait(60)
        other.communicate(b"\n")
        assert [future.result() for future in wrong] == [[], []]
    assert other.returncode == 0


def break_the_context():
    import cupy

    source = 'extern "C" __global__ void fault() { __trap(); }'
    cupy.RawKernel(source, "fault")((1,), (1,), ())


@pytest.mark.gpu
def test_gpu_workers_with_a_broken_context_are_replaced(no_cluster, tmp_path):
    with mg.start(2, backend="cuda") as cluster:
        job, before = jobs(tmp_path)["LU"], cluster.client.run(os.getpid)
        placed = job.placed()
        cluster.client.run(break_the_context, workers=[min(before)], on_error="ignore")
        assert job.is_right(on_host(job.call(*placed)))
        assert eventually(lambda: len(set(cluster.client.nthreads()) - set(before)) == 1, 60)
        assert solves()


@pytest.mark.gpu
def test_a_broken_context_in_a_cupy_process_says_to_restart():
    program = (
        "import cupy, multigpu as mg; a = cupy.eye(4); mg.solve(a, a)\n"
        "from tests.runtime.test_campaign import break_the_context; break_the_context()\n"
        "mg.solve(a, a)"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert run.returncode
    assert "restart Python" in run.stderr
