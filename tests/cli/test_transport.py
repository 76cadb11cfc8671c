"""The doctor's trial of the communicator, and its check of /dev/shm."""

import re
from collections import Counter
from types import SimpleNamespace

import dask
import pytest

from multigpu.backend.cuda.inventory import Gpu, Inventory
from multigpu.backend.select import CPU
from multigpu.cli import installation, transport
from multigpu.cli.transport import Link, Report
from multigpu.runtime.comm.communicator import Communicator


def assert_healthy(cluster, route):
    collectives, *links = transport.examine(cluster, devices := cluster.devices)
    assert collectives.status == "ok" and route in collectives.detail
    assert len(links) == len(devices) * (len(devices) - 1) // 2
    assert links[0].name == "link 0 to 1"
    for link in links:
        assert link.status == "ok" and re.fullmatch(rf"{route}.*, [\d.]+ [kMGT]B/s", link.detail)


def test_every_link_has_a_kind_and_a_rate(team):
    apart = len({device["device_id"] for device in team.devices}) == len(team.devices)
    on_gpus = "by NCCL" if apart else "by CUDA IPC"
    assert_healthy(team, on_gpus if team.backend == "cuda" else "through the host")


def test_the_setting_asks_for_nccl_on_gpus_only(team):
    with dask.config.set({"multigpu.nccl": True}):
        assert_healthy(team, "by NCCL" if team.backend == "cuda" else "through the host")


def test_a_transport_that_moves_nothing_is_caught():
    def nothing(*args):
        return None

    idle = SimpleNamespace(broadcast=nothing, allreduce=nothing, exchange=nothing, queues=False)
    comm = Communicator(idle, (0, 1), 1)
    wrong = transport._wrong_collectives(CPU, comm)
    finding = transport._collectives("TCP", [Report(wrong, Counter(), [], "", {})])
    assert (finding.status, finding.detail) == ("failed", "a wrong all-reduce and broadcast")


@pytest.mark.parametrize(
    ("link", "host", "peers", "status", "kind"),
    [
        (("nccl", True), "a", {"bus0": "NVLink"}, "ok", "by NCCL over NVLink"),
        (("nccl", True), "a", {"bus0": None}, "ok", "by NCCL over shared memory"),
        (("nccl", True), "a", {}, "ok", "by NCCL within the host"),
        (("nccl", True), "b", {"bus0": "NVLink"}, "ok", "by NCCL over the network"),
        (("host", True), "a", {}, "warning", "through the host"),
        (("ipc", False), "a", {}, "failed", "by CUDA IPC"),
    ],
)
def test_the_kinds_of_link_between_gpus(link, host, peers, status, kind):
    devices = [{"worker": str(i), "backend": "cuda", "device_id": f"bus{i}"} for i in range(2)]
    reports = [
        Report([], Counter(), [], "a", {}),
        Report([], Counter(), [Link(0, link[0], 2e11, link[1])], host, peers),
    ]
    (finding,) = transport._links(devices, reports)
    assert (finding.status, finding.detail) == (status, f"{kind}, 200 GB/s")


def test_a_gpu_lists_its_own_links_only(monkeypatch):
    gpus = [Gpu("H100", 1, (9, 0), bus) for bus in "abc"]
    inventory = Inventory((13, 0), gpus, {(0, 1): "NVLink", (0, 2): "PCIe", (1, 2): None})
    monkeypatch.setattr(transport, "take_inventory", lambda: inventory)
    backend = SimpleNamespace(name="cuda", describe=lambda: {"id": "b"})
    assert transport._peers(backend) == {"a": "NVLink", "c": None}


def test_many_workers_time_only_a_ring():
    assert len(transport.pairs_to_time(8)) == 28
    senders, receivers = zip(*transport.pairs_to_time(64), strict=True)
    assert sorted(senders) == sorted(receivers) == list(range(64))


@pytest.mark.parametrize(("free", "status"), [(2**26, "warning"), (2**30, "ok")])
def test_a_containers_shared_memory_is_too_small(monkeypatch, free, status):
    inventory = Inventory((13, 0), [Gpu("H100", 1, (9, 0), "a")], {})
    monkeypatch.setattr(installation, "take_inventory", lambda: inventory)
    monkeypatch.setattr(installation.shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    finding = {f.name: f for f in installation.examine("cuda")}["shared memory"]
    assert finding.status == status and ("--shm-size" in str(finding.fix)) == (status != "ok")
