"""The variables that a worker hands to NCCL, on imitated nodes."""

import os
from types import SimpleNamespace

import pytest

from multigpu.runtime.comm import nccl_environment
from tests.backend.imitations import imitate_nvml

INTERFACES = {"lo": "127.0.0.1", "ib0": "192.0.2.1"}


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """Gives the environment of a new worker. Its addresses are only names, and are never used."""
    interfaces = {name: [SimpleNamespace(address=host)] for name, host in INTERFACES.items()}
    monkeypatch.setattr(nccl_environment.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(nccl_environment, "_SITE_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(nccl_environment, "_home", lambda: tmp_path)

    def configure(port=1, on="ib0", cards="ab", device="a", shares_gpu=False, **environment):
        backend = SimpleNamespace(describe=lambda: {"id": device})
        with monkeypatch.context() as patch:
            imitate_nvml(patch, {bus: {} if bus.islower() else None for bus in cards})
            patch.setattr(nccl_environment, "cuda_backend", lambda: backend)
            patch.setattr(os, "environ", environment)
            address = f"tcp://{INTERFACES[on]}:{port}"
            nccl_environment.configure.__wrapped__(address, shares_gpu=shares_gpu)
        return environment

    return configure


def test_two_jobs_on_one_node_count_as_two_hosts(configured):
    def host(port, cards):  # A capital stands for a card that is listed, but forbidden.
        return configured(port, cards=cards, device=cards[port % 2])["NCCL_HOSTID"]

    assert host(0, "ab") == host(1, "ba") == host(2, "abCD")
    assert host(0, "ab") != host(3, "cd") == host(4, "cd")
    assert "NCCL_HOSTID" not in configured(cards="")


@pytest.mark.parametrize("options", [{"shares_gpu": True}, {"device": "a/MIG-1"}])
def test_ranks_on_one_card_count_as_hosts_of_their_own(configured, options):
    assert configured(1, **options)["NCCL_HOSTID"] != configured(2, **options)["NCCL_HOSTID"]


def test_only_a_loopback_cluster_is_kept_off_rdma(configured):
    local, remote = configured(on="lo"), configured(on="ib0")
    assert (local["NCCL_SOCKET_IFNAME"], local["NCCL_NET"]) == ("=lo", "Socket")
    assert remote["NCCL_SOCKET_IFNAME"] == "=ib0" and "NCCL_NET" not in remote


@pytest.mark.parametrize("name", ["nccl.conf", ".nccl.conf", "chosen.conf"])
def test_the_defaults_give_way_to_configuration_files(configured, tmp_path, name):
    (tmp_path / name).write_text("NCCL_SOCKET_IFNAME==ens1\n#NCCL_RAS_ENABLE=1\nNCCL_HOSTID\n")
    chosen = {"NCCL_CONF_FILE": str(tmp_path / name)} if name == "chosen.conf" else {}
    found = configured(**chosen)
    assert "NCCL_SOCKET_IFNAME" not in found
    assert found["NCCL_RAS_ENABLE"] == "0" and found["NCCL_HOSTID"]


def test_the_defaults_give_way_to_the_environment(configured):
    own = {"NCCL_SOCKET_IFNAME": "eth", "NCCL_HOSTID": "x", "NCCL_RAS_ENABLE": "1"}
    assert configured(**own) == own
