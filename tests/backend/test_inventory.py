"""Telling MIG instances apart, and finding NVLink."""

import sys
from types import SimpleNamespace

import pytest

from multigpu.backend.cuda import inventory, nvml
from multigpu.runtime.cluster.cluster import workers_for
from tests.backend.imitations import imitate_nvml


@pytest.mark.parametrize(
    ("card", "name"), [({"mig": 1, "links": [1]}, "H100"), (None, "H100 MIG 1g.10gb")]
)
def test_mig_instances_of_one_card_are_different_devices(monkeypatch, card, name):
    def get_device(out, ordinal):
        out._obj.value = ordinal
        return 0

    def get_uuid(out, device):
        out.raw = bytes([device.value] * 16)
        return 0

    driver = SimpleNamespace(cuDeviceGet=get_device, cuDeviceGetUuid_v2=get_uuid)
    monkeypatch.setattr(inventory.ctypes, "CDLL", lambda name: driver)
    imitate_nvml(monkeypatch, {"0:1": card, "0:2": {}})
    ids = [inventory.device_id(ordinal, name, "0:1") for ordinal in (0, 1, 0)]
    assert ids[0] == ids[2] != ids[1]
    assert inventory.is_mig_instance(ids[0]) and not inventory.nvlink_domain(ids[0], "node")
    assert inventory.device_id(2, "H100", "0:2") == "0:2"


@pytest.mark.parametrize(
    ("card", "domain"),
    [
        ({"links": [0, 0, 1]}, "node"),
        ({"links": [1], "fabric": (0, 5, 3)}, "node"),
        ({"links": [1], "fabric": (7, 5, 2)}, "node"),
        ({"links": [1], "fabric": (7, 5, 3)}, "0007/5"),
        ({"links": [0, 0]}, ""),
        ({}, ""),
        (None, ""),
    ],
)
def test_nvlink_joins_a_host_or_a_completed_fabric(monkeypatch, card, domain):
    imitate_nvml(monkeypatch, {"0:1": card})
    assert inventory.nvlink_domain("0:1", "node") == domain


def test_nothing_is_known_without_nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert not inventory.nvlink_domain("0:1", "node")
    assert nvml.accessible_cards() == [] and nvml.utilisation("0:1") is None


def test_nvlink_domains_are_known_but_not_public(team):
    keys = ["worker", "address", "host", "backend", "device", "device_id"]
    assert all(list(device) == keys for device in team.devices)
    for worker in workers_for(team, "test").known.values():
        domain = inventory.nvlink_domain(worker["device_id"], worker["host"])
        assert worker["domain"] == (domain if team.backend == "cuda" else "")


@pytest.mark.gpu
def test_nvml_knows_the_real_card():
    bus = inventory.take_inventory().gpus[0].bus
    assert all(card.startswith("GPU-") for card in nvml.accessible_cards() or [""])
    assert nvml.fabric_of(bus) is None or nvml.has_active_nvlink(bus)
    assert nvml.is_partitioned(bus) or 0 <= nvml.utilisation(bus) <= 1
