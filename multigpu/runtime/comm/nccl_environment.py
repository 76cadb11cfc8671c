"""The variables that NCCL reads from a worker's environment, once, at its first use."""

from __future__ import annotations

import os

import psutil
from distributed.comm import get_address_host


def configure(address: str, *, shares_gpu: bool) -> None:
    """Set the defaults for the worker at `address`. What the user has set stays."""
    host = get_address_host(address)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            # Left alone, NCCL would listen on the network while Dask keeps to loopback.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # That service would open a further port.
    if shares_gpu:  # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", address)
