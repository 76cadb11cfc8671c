"""The variables that NCCL reads from a worker's environment, once, at its first use."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from distributed.comm import get_address_host

from multigpu.backend.cuda import inventory, nvml
from multigpu.backend.select import cuda_backend

_SITE_FILE = Path("/etc/nccl.conf")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@cache
def configure(address: str, *, shares_gpu: bool) -> None:
    """Set the defaults for the worker at `address`. What the user or the site has set stays."""
    # NCCL prefers the environment to its files, so a default of ours would hide the site's value.
    in_files = _names_in_files()
    for name, value in _defaults(address, shares_gpu).items():
        if name not in in_files:
            os.environ.setdefault(name, value)


def _defaults(address: str, shares_gpu: bool) -> dict[str, str]:
    host = get_address_host(address)
    defaults = {"NCCL_RAS_ENABLE": "0"}  # That service would open a further port.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            # Left alone, NCCL would listen on the network while Dask keeps to loopback.
            defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"
    if _is_loopback(host):
        # That interface binds only sockets. NCCL would still send its data by InfiniBand or RoCE.
        defaults["NCCL_NET"] = "Socket"
    if shares_gpu or inventory.is_mig_instance(cuda_backend().describe()["id"]):
        # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
        defaults["NCCL_HOSTID"] = address
    elif cards := nvml.accessible_cards():
        # NCCL looks up the GPU of every rank on its host in NVML, and fails if a cgroup hides one.
        # So two batch jobs on one node, each with its own GPUs, must count as two hosts.
        defaults["NCCL_HOSTID"] = _host_id(cards)
    return defaults


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host_id(cards: list[str]) -> str:
    """Refine NCCL's own idea of a host, which is its name and boot, by the cards that it sees."""
    parts = [socket.gethostname(), *cards]
    with suppress(OSError):
        parts.append(_BOOT_ID.read_text())
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _names_in_files() -> set[str]:
    """Return the variables that NCCL will find in the user's configuration file or the site's."""
    names = set()
    for path in (os.environ.get("NCCL_CONF_FILE") or _home() / ".nccl.conf", _SITE_FILE):
        with suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            names |= {line.partition("=")[0] for line in lines if "=" in line}
    return names


def _home() -> Path:
    """Return the home folder as NCCL finds it, in the password database and not in `HOME`."""
    import pwd  # A client on Windows imports this module, but never gets here.

    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:  # A container's user may have no entry, and NCCL then reads no such file.
        return Path(os.devnull)
