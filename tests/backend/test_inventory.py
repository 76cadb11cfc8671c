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
    assert inventory.is_mig_instance(ids[0]) and not inventory.has_fast_links(ids[0])
    assert inventory.device_id(2, "H100", "0:2") == "0:2"


@pytest.mark.parametrize(
    ("card", "fast"),
    [({"links": [0, 0, 1]}, True), ({"links": [0, 0]}, False), ({}, False), (None, False)],
)
def test_links_are_fast_if_any_nvlink_is_up(monkeypatch, card, fast):
    imitate_nvml(monkeypatch, {"0:1": card})
    assert inventory.has_fast_links("0:1") is fast


def test_nothing_is_known_without_nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert not inventory.has_fast_links("0:1")
    assert nvml.accessible_cards() == [] and nvml.utilisation("0:1") is None


def test_fast_links_are_known_but_not_public(team):
    keys = ["worker", "address", "host", "backend", "device", "device_id"]
    assert all(list(device) == keys for device in team.devices)
    for worker in workers_for(team, "test").known.values():
        fast = team.backend == "cuda" and inventory.has_fast_links(worker["device_id"])
        assert worker["fast_links"] is fast


@pytest.mark.gpu
def test_nvml_knows_the_real_card():
    bus = inventory.take_inventory().gpus[0].bus
    assert all(card.startswith("GPU-") for card in nvml.accessible_cards() or [""])
    assert nvml.is_partitioned(bus) or 0 <= nvml.utilisation(bus) <= 1
