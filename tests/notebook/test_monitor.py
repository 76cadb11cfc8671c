import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import Client

import multigpu as mg
from multigpu.runtime.execution.retry import run_operation
from tests.support import definite, eventually, random, solves, stored_keys


@pytest.fixture
def panel(cluster):
    panel = mg.monitor()
    yield panel
    panel.close()


def shows(panel, text):
    return eventually(lambda: text in panel._heading.value + panel._body.value)


def monitor_threads():
    return [thread for thread in threading.enumerate() if thread.name == "multigpu-monitor"]


def test_operations_their_errors_and_the_map_appear(cluster, panel):
    assert mg.monitor(cluster) is panel
    mg.LU(mg.asarray(random((64, 64))), block=8)
    assert shows(panel, "8 of 8 panels")
    with pytest.raises(mg.NotPositiveDefiniteError):
        mg.Cholesky(mg.asarray(np.diag(np.arange(64.0, 0, -1) - 24)), block=8)
    assert shows(panel, "NotPositiveDefiniteError: the leading minor ending at row 40")
    assert shows(panel, "5 of 8 panels")
    mg.expm(da.ones((8, 3, 3), chunks=(2, 3, 3))).compute()
    assert shows(panel, "<b>expm</b>")


def test_the_residuals_of_eigsh_and_svds_are_drawn(panel):
    a = mg.sparse.asarray(scipy.sparse.diags_array(np.arange(1.0, 201) ** 2))
    for name, options in ("eigsh", {"which": "largest"}), ("svds", {}):
        getattr(mg.sparse, name)(a, 2, rtol=1e-5, **options)
        assert shows(panel, f"{name}, iteration")
        assert eventually(lambda: panel._watcher.curve[1].residuals[-1] <= 1e-5)
        assert panel._watcher.curve[1].residuals[0] > 1e-3
        assert shows(panel, 'class="mg-curve"') and shows(panel, "aiming at 1e-05")


def test_heartbeats_carry_the_planned_flops(cluster):
    team = cluster._workers
    mg.LU(mg.asarray(random((96, 96))), block=16)
    operation = team.activity.operations()[-1]
    assert operation.flops == pytest.approx(2 / 3 * 96**3)

    def done():
        return sum(
            w.get("jobs", {}).get(operation.id, {}).get("flops", 0) for w in team.metrics().values()
        )

    assert eventually(lambda: done() == pytest.approx(operation.flops))
    for worker in team.metrics().values():
        assert 0 <= worker["used"] < worker["limit"]
        assert worker["utilisation"] >= 0
        assert (worker["received"] > 0) == (len(cluster.devices) > 1)


def test_cancel_from_another_thread_stops_the_work_and_frees_it(cluster, panel):
    gc.collect()
    a = mg.asarray(definite(300))
    clicker = threading.Thread(
        target=lambda: eventually(lambda: not panel._cancel.disabled) and panel._cancel.click()
    )
    assert eventually(lambda: panel._cancel.disabled)
    clicker.start()
    with pytest.raises(mg.CancelledError, match="eigh"):
        mg.eigh(a, block=10)
    clicker.join()
    assert shows(panel, ">cancelled<")
    assert eventually(lambda: all("asarray" in key[0] for key in stored_keys(cluster)))
    assert solves()


def test_busy_devices_show_their_utilisation_and_cancel_stops_their_kernels(cluster, panel):
    """Other processes can only add to a GPU's utilisation, so an idle reading is not tested."""
    gc.collect()
    n = 8192 if cluster.backend == "cuda" else 400
    a = mg.asarray(da.random.default_rng(0).standard_normal((n, n), chunks=(n, n // 8)))

    begun, deadline = threading.Event(), time.monotonic() + 90

    def factor_until_cancelled():
        while time.monotonic() < deadline:
            mg.LU(a, block=n // 16).close()
            begun.set()

    def is_busy():
        workers = list(panel._watcher.workers.values())
        shares = [worker.now["utilisation"] for worker in workers if worker.rate("flops") > 0]
        return any(share is None or share > 0.05 for share in shares)  # MIG gives None.

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(run_operation, cluster._workers, "factoring", 0, factor_until_cancelled)
        # The panel may still show earlier work, and Cancel stops only what has begun.
        was_busy = begun.wait(30) and eventually(
            lambda: is_busy() and not panel._cancel.disabled, 60
        )
        cluster._workers.activity.cancel()
    assert was_busy and isinstance(work.exception(), mg.CancelledError)
    assert eventually(lambda: not any(key[0].startswith("lu") for key in stored_keys(cluster)))
    assert eventually(lambda: not any(w["busy"] for w in cluster._workers.metrics().values()))
    assert solves()


def test_it_stops_with_itself_or_with_its_cluster(backend):
    assert eventually(lambda: not monitor_threads())
    with mg.start(1, backend=backend) as cluster:
        mg.monitor().close()
        assert eventually(lambda: not monitor_threads())
        with Client(cluster.client.scheduler.address) as client:
            with mg.connect(client):
                borrowed = mg.monitor()
                mg.connect(client).close()
                assert borrowed.is_live
            assert shows(borrowed, ">closed<")
        own = mg.monitor(cluster)
    assert shows(own, ">closed<")
    assert eventually(lambda: "mg-workers" not in own._body.value)
    assert eventually(lambda: not monitor_threads())


def test_without_a_second_shell_it_says_to_interrupt(cluster, monkeypatch):
    monkeypatch.setattr(
        "multigpu.notebook.panel.get_ipython", lambda: SimpleNamespace(kernel=object())
    )
    panel = mg.monitor()
    assert (panel._cancel.layout.display, panel._advice.layout.display) == ("none", None)
    panel.close()


def test_it_needs_a_cluster(no_cluster):
    with pytest.raises(ValueError, match=r"mg\.start"):
        mg.monitor()
    with pytest.raises(TypeError, match=r"mg\.connect"):
        mg.monitor("tcp://127.0.0.1:8786")
