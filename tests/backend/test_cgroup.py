"""The host's memory, as Slurm, Kubernetes and Docker limit it."""

from types import SimpleNamespace

import psutil
import pytest

import multigpu as mg
from multigpu.backend.cpu import cgroup
from multigpu.backend.protocol import Pinned
from multigpu.backend.select import CPU
from multigpu.runtime import dask_compat
from multigpu.runtime.data.memory_budget import budget_of

MIB = 2**20


def v2(limit, used=0, cache=0, high="max"):
    stat = f"anon 1\nshmem 5\nactive_file {cache * MIB // 4}\ninactive_file {3 * cache * MIB // 4}"
    limit = "max" if limit is None else limit * MIB
    return {"max": limit, "high": high, "current": used * MIB, "stat": stat}


def v1(limit, used=0, cache=0):
    stat = f"inactive_file 7\ntotal_active_file 0\ntotal_inactive_file {cache * MIB}"
    limit = 2**63 - 4096 if limit is None else limit * MIB
    return {"limit_in_bytes": limit, "usage_in_bytes": used * MIB, "stat": stat}


@pytest.fixture
def imitate(monkeypatch, tmp_path):
    """Put this process in cgroups, on a host that has 8000 MiB of its 9000 available."""
    host = psutil.virtual_memory()._replace(total=9000 * MIB, available=8000 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroup, "_MOUNT", tmp_path)

    def make(membership, groups):
        if membership:
            (tmp_path / "membership").write_text(f"{membership}\n")
        for folder, files in groups.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / folder / f"memory.{name}").write_text(f"{text}\n")

    return make


HOSTS = {
    "no cgroups": (None, {}, None, 8000),
    "no limit": ("0::/user", {"user": v2(None, 50)}, None, 8000),
    "pod": ("0::/", {"": v2(400, 100)}, 400, 300),
    "pod that has read files": ("0::/", {"": v2(400, 390, cache=300)}, 400, 310),
    "throttled pod": ("0::/", {"": v2(400, 300, high=200 * MIB)}, 200, 0),
    "slurm": ("0::/job/step:0", {"job": v2(400, 150), "job/step:0": v2(None, 9)}, 400, 250),
    "slurm's other steps": ("0::/job/0", {"job": v2(400, 350), "job/0": v2(200, 9)}, 200, 50),
    "slurm, v1": (
        "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/",
        {"memory": v1(None), "memory/job": v1(400, 150, 50), "memory/other": v1(1)},
        400,
        300,
    ),
    "docker, v1": ("4:memory:/docker/0123", {"memory": v1(400, 100)}, 400, 300),
    "busy host": ("0::/", {"": v2(8500, 100)}, 8500, 8000),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_limit_counts_and_the_file_cache_does_not(imitate, host):
    membership, groups, limit, free = HOSTS[host]
    imitate(membership, groups)
    assert cgroup.memory_limit() == (limit and limit * MIB)
    assert CPU.memory().free == free * MIB


def test_a_workers_budget_stays_within_its_job(imitate):
    imitate(*HOSTS["slurm"][:2])
    unlimited = SimpleNamespace(memory_limit=None)
    worker = SimpleNamespace(data=SimpleNamespace(), memory_manager=unlimited)
    assert isinstance(budget_of(worker, CPU).refusal(251 * MIB, None, "it"), mg.OutOfMemoryError)
    worker.data.device_buffer = SimpleNamespace(n=100 * MIB)
    pool = SimpleNamespace(pinned=lambda: Pinned(used=5 * MIB, idle=7 * MIB))
    gpu = SimpleNamespace(memory=lambda: (0, 120 * MIB), host=pool)
    assert budget_of(worker, gpu).with_spilling == 357 * MIB


def test_workers_divide_their_jobs_memory(no_cluster, imitate):
    imitate("0::/job/step", {"job": v2(3000)})
    with mg.start(2, backend="cpu", processes=False) as cluster:
        limits = cluster.client.run(lambda dask_worker: dask_compat.host_memory_limit(dask_worker))
    assert list(limits.values()) == [1500 * MIB] * 2
