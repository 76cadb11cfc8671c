"""Which GPU a worker gets, and how much of its memory."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import dask
import pytest
import zict
from distributed import get_worker

import multigpu as mg
from multigpu.backend.cpu.host import CpuHost
from multigpu.backend.cuda import driver, inventory
from multigpu.runtime import dask_compat
from multigpu.runtime.cluster import dask_cuda_compat, launch, plugin
from multigpu.runtime.data.memory_budget import budget_of
from tests.backend.imitations import imitate_nvml, imitate_rmm
from tests.support import solves

GIB = 2**30

DRIVER = """
import ctypes, os, runpy

class Driver:
    "Like the real one, it reads the variable only when it first starts."
    order = None

    def cuInit(self, flags):
        self.order = self.order or os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        return 0

    def cuDeviceGetCount(self, out):
        out._obj.value = len(self.order)
        return 0

    def cuDeviceGet(self, out, ordinal):
        out._obj.value = int(self.order[ordinal])
        return 0

    def cuDeviceGetUuid_v2(self, out, device):
        out.raw = bytes([device.value] * 16)
        return 0

    def cuDeviceTotalMem_v2(self, out, device):
        return 0

driver = Driver()
"""


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    """This process, and each that the driver's module starts, sees a host with two GPUs."""
    script = f"runpy.run_path({driver.__file__!r}, run_name='__main__')"
    (tmp_path / "driver.py").write_text(f"{DRIVER}ctypes.CDLL = lambda name: driver\n{script}")
    monkeypatch.setattr(driver, "__file__", str(tmp_path / "driver.py"))
    exec(DRIVER, names := {})
    monkeypatch.setattr(driver.ctypes, "CDLL", lambda name: names["driver"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    imitate_nvml(monkeypatch, {"0:1": {}, "0:2": {}})


@pytest.mark.parametrize("dealt", ["0,1", "1,0", "1"])
@pytest.mark.parametrize("early", [False, True])
def test_a_worker_that_used_cuda_before_it_was_dealt_a_gpu(two_gpus, monkeypatch, dealt, early):
    if early:
        driver.visible_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", dealt)
    driver.visible_gpus()
    if early and dealt != "0,1":
        with pytest.raises(RuntimeError, match=r"dealt GPU 1 \(0101.*another \(0000.*__main__"):
            inventory.check_dealt(0, "0:1")
    else:
        inventory.check_dealt(0, "0:1")


def test_a_host_with_one_gpu_starts_no_process_to_check_it(monkeypatch):
    imitate_nvml(monkeypatch, {"0:1": {}})
    monkeypatch.setattr(driver.subprocess, "run", run := MagicMock())
    inventory.check_dealt(0, "0:1")
    run.assert_not_called()


@pytest.mark.gpu
def test_a_new_process_finds_the_real_gpu():
    assert driver.visible_gpus() and driver.first_gpu_of_a_new_process() == driver.uuid_of(0)


def set_up(monkeypatch, its_plugin, spill_limit, total, layers=("Cuda",), maximum=None):
    """Start a GPU worker's backend, and return its spill limit and its budget in GiB."""
    pools = imitate_rmm(monkeypatch, layers, total * GIB)
    backend = SimpleNamespace(host=CpuHost())

    def serve(*arguments):
        backend.memory = (pool := pools.Pool(*arguments)).memory
        return pool

    backend.serve = serve
    options = {"initial_pool_size": maximum and 256, "maximum_pool_size": maximum}
    setup = type("RMMSetup", (), {"__module__": "dask_cuda.plugins", **options})()
    store = {} if spill_limit is None else zict.Buffer({}, {}, spill_limit)
    its_plugin._worker = worker = SimpleNamespace(
        plugins={"rmm": setup},
        data=SimpleNamespace(device_buffer=store),
        memory_manager=SimpleNamespace(memory_limit=None),
    )
    monkeypatch.setattr(plugin, "cuda_backend", lambda: backend)
    monkeypatch.setattr(dask_compat, "register_device_type", MagicMock())
    monkeypatch.setattr(plugin, "gpu_array_type", MagicMock())
    its_plugin._start_backend()
    return dask_compat.spill_limit(worker) / GIB, budget_of(worker, backend).free / GIB


@pytest.mark.parametrize(
    ("total", "layers", "maximum", "expected"),
    [
        (80, ["Cuda"], None, (64, 72)),
        (20, ["Cuda"], None, (14.4, 18)),  # A MIG instance of that card.
        (5, ["Cuda"], None, (3.2, 4)),
        (80, ["Cuda", ("Pool", GIB)], None, (64, 72)),
        (80, ["Cuda", ("Pool", 76 * GIB)], None, (64, 76)),
        (80, ["Cuda", ("Pool", GIB)], 10 * GIB, (8, 10)),
        (80, ["Async", ("Limiting", 10 * GIB)], None, (8, 10)),
    ],
)
def test_someone_elses_worker_spills_before_its_pool_is_full(
    monkeypatch, total, layers, maximum, expected
):
    found = set_up(monkeypatch, plugin.BackendPlugin(), 64 * GIB, total, layers, maximum)
    assert found == pytest.approx(expected)


@pytest.fixture
def gpu_cluster(monkeypatch):
    """Return the settings that `start` gives Dask-CUDA, and the workers' plugin."""
    monkeypatch.setattr(dask_compat, "sharing_cuda_cluster", dict)
    monkeypatch.setattr(inventory, "take_inventory", lambda: None)
    monkeypatch.setitem(sys.modules, "dask_cuda.device_host_file", MagicMock())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    imitate_nvml(monkeypatch, {"0:1": {}})
    return launch._gpu_cluster


@pytest.mark.parametrize(
    ("workers", "limit", "expected"),
    [
        (1, "auto", (28.8, 36)),
        (4, "auto", (7.2, 9)),
        (8, "auto", (3.2, 4)),
        (1, 0.5, (20, 36)),
        (1, "0.5", (20, 36)),
        (1, 1.0, (28.8, 36)),
        (1, "2GiB", (2, 36)),
        (2, 3 * GIB, (3, 18)),
        (1, None, (0, 36)),
        (1, 0, (0, 36)),
    ],
)
def test_limits_follow_the_workers_own_device(gpu_cluster, monkeypatch, workers, limit, expected):
    settings, its_plugin = gpu_cluster(workers, 1, limit, {})
    assert not {"data", "preload", "CUDA_VISIBLE_DEVICES"} & set(settings)
    found = set_up(monkeypatch, its_plugin, settings["device_memory_limit"], 40)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("variable", "visible", "dealt"),
    [(None, 2, ["MIG-0", "MIG-1"]), ("MIG-a,MIG-b", 1, ["MIG-a", "MIG-b"])],
)
def test_mig_instances_are_dealt_without_asking_for_their_cards_memory(
    gpu_cluster, monkeypatch, variable, visible, dealt
):
    instances = [inventory.Gpu("H100 MIG 1g.10gb", 10 * GIB, (9, 0), "0:1")] * visible
    monkeypatch.setattr(inventory, "take_inventory", lambda: SimpleNamespace(gpus=instances))
    monkeypatch.setattr(inventory, "uuid_of", str)
    imitate_nvml(monkeypatch, {"0:1": {"mig": 1}})
    if variable:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    settings, its_plugin = gpu_cluster(None, visible, 0.5, {"memory_limit": "1GiB"})
    assert (settings["CUDA_VISIBLE_DEVICES"], settings["n_workers"]) == (dealt, 2)
    _, store = settings["data"]
    assert store["memory_limit"] == GIB
    assert set_up(monkeypatch, its_plugin, store["device_memory_limit"], 10) == (5, 9)


NVML_UNDER_MIG = """
class NVMLError(Exception): pass
class NVMLError_NoPermission(NVMLError): pass
class NVMLError_NotSupported(NVMLError): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 1
def nvmlDeviceGetHandleByIndex(index): return index
nvmlDeviceGetHandleByPciBusId = nvmlDeviceGetHandleByIndex
def nvmlDeviceGetMemoryInfo(card): raise NVMLError_NoPermission
"""


def test_dask_starts_where_nvml_refuses(tmp_path):
    (tmp_path / "pynvml.py").write_text(NVML_UNDER_MIG)
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import multigpu as mg\n"
        "with mg.start(1, backend='cpu', processes=False) as c: print(len(c.devices))"
    )
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1\n"


@pytest.mark.gpu
def test_a_real_capped_pool_with_the_store_that_mig_needs(no_cluster, monkeypatch):
    monkeypatch.setattr(launch.nvml, "withholds_memory", lambda: True)
    options = {"rmm_pool_size": "256MiB", "rmm_maximum_pool_size": "1GiB"}

    def limits():
        worker = get_worker()
        return dask_cuda_compat.maximum_pool_size(worker), dask_compat.spill_limit(worker)

    with (
        dask.config.set({"distributed.diagnostics.nvml": True}),  # This restores it afterwards.
        mg.start(1, backend="cuda", **options) as cluster,
    ):
        assert solves()
        assert cluster.client.submit(limits).result() == (GIB, int(0.8 * GIB))
        assert sum(cluster.snapshot()["workers"][0]["memory"].values()) <= GIB
