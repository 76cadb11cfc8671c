"""How a scheduler, a host's workers and a user's command are started, in every recipe."""

from __future__ import annotations

import ipaddress
import os
import re
import shutil
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keyfile
from dask.system import CPU_COUNT
from distributed.comm import get_address_host_port
from distributed.utils import get_ip, get_ip_interface

from multigpu.backend.cuda import nvml
from multigpu.backend.cuda.driver import visible_gpus
from multigpu.runtime.data.memory_budget import share_of_job

DASK = (sys.executable, "-m", "dask")

# Dask's HTTP servers ask for no certificate and cannot be turned off. So they get no pages,
# and stay on loopback.
HTTP_ADDRESS = "127.0.0.1:0"
HTTP_FLAGS = ("--no-dashboard", "--dashboard-address", HTTP_ADDRESS)
NO_PAGES: dict[str, Any] = {"distributed.scheduler.http.routes": []}


def server_environment(key: Path) -> dict[str, str]:
    no_pages = {f"DASK_DISTRIBUTED__{role}__HTTP__ROUTES": "[]" for role in ("SCHEDULER", "WORKER")}
    # Under MIG, NVML can refuse what Dask asks it, which would stop a scheduler or a CPU worker.
    no_nvml = {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"} if nvml.withholds_memory() else {}
    return {**keyfile.environment(key), **no_pages, **no_nvml}


def blas_threads(cores: int, workers: int) -> dict[str, str]:
    threads = str(max(1, cores // workers))
    return {f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS")}


def scheduler_host(interface: str | None) -> str:
    """One address, since Dask would otherwise listen on all."""
    if interface:
        return str(get_ip_interface(interface))
    name, remedy = socket.gethostname(), "name the interface that the workers can reach"
    try:
        host = socket.gethostbyname(name)
    except OSError:
        raise ValueError(f"this host's name, {name}, has no address; {remedy}") from None
    if ipaddress.ip_address(host).is_loopback:
        raise ValueError(f"this host's name, {name}, stands for loopback ({host}); {remedy}")
    return host


def check_address(address: str) -> str:
    if not (match := re.fullmatch(r"tls://[^/]+:(\d+)", address)) or int(match[1]) >= 2**16:
        raise ValueError(f"the scheduler's address must read tls://HOST:PORT, not {address!r}")
    return address


def worker_host(address: str) -> str:
    """This host's address on the way to the scheduler. Left alone, a worker listens on all."""
    host, port = get_address_host_port(address)
    try:
        socket.gethostbyname(host)
    except OSError:
        raise ValueError(
            f"cannot find the scheduler's host, {host}; give its IPv4 address"
        ) from None
    return str(get_ip(host, port))


def count_workers(backend: str, wanted: int | None) -> int:
    if backend == "cpu":
        return wanted or min(CPU_COUNT, 4)
    if wanted:
        raise ValueError("there is one worker for each GPU; choose them by CUDA_VISIBLE_DEVICES")
    if not (gpus := len(visible_gpus())):
        raise ValueError("no GPU is visible; check nvidia-smi, or pass --backend cpu")
    if nvml.withholds_memory():
        raise ValueError(
            "NVML withholds a GPU's memory, as it does under MIG, and `dask cuda worker` cannot "
            "start without it; use mg.start on this host, or a host with whole GPUs"
        )
    return gpus


def worker_command(address: str, backend: str, count: int, interface: str | None) -> list[str]:
    kind = ["cuda", "worker"] if backend == "cuda" else ["worker", "--nworkers", str(count)]
    return [
        *DASK,
        *kind,
        check_address(address),
        *("--memory-limit", str(share_of_job(count) or 1 / count)),
        *("--nthreads", "1", "--death-timeout", "60"),
        *("--name", f"{socket.gethostname()}-{os.getpid()}"),
        *HTTP_FLAGS,
        *(("--interface", interface) if interface else ("--host", worker_host(address))),
    ]


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise ValueError("give the command to run, such as: multigpu solve A.npy")
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"cannot run {command[0]!r}; is its environment active?")


def client_command(command: Sequence[str], address: str) -> list[str]:
    """multigpu's own commands get `--scheduler`. Others read DASK_SCHEDULER_ADDRESS."""
    words = list(command)
    if Path(words[0]).name == "multigpu":
        words[2:2] = ["--scheduler", address]
    elif words[1:3] == ["-m", "multigpu"]:
        words[4:4] = ["--scheduler", address]
    return words


def client_environment(key: Path, address: str) -> dict[str, str]:
    scheduler = {"DASK_SCHEDULER_ADDRESS": check_address(address)}
    return {**os.environ, **keyfile.environment(key), **scheduler}
