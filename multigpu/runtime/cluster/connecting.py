"""Connecting to a cluster that is already running."""

from __future__ import annotations

import json
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client

from multigpu.runtime.cluster.cluster import STALL_TIMEOUT, Cluster, check_stall_timeout, workers_of

_GRACE_SECONDS = 2


def connect(client_or_address: Any, **options: Any) -> Cluster:
    """Use a cluster that is already running: on the GPU if its workers are Dask-CUDA's.

    Parameters
    ----------
    client_or_address
        A `distributed.Client`, a Dask cluster, a scheduler's address, or a scheduler file.
    **options
        `stall_timeout`, as for `start`, and any argument of `distributed.Client`, such as
        `security`, or `timeout` in seconds (30).

    Raises
    ------
    ConnectionError
        If no scheduler has answered within `timeout`.
    ValueError
        If the workers' backends differ, or anyone's version of multigpu or of Python does.
    """
    stall_timeout = check_stall_timeout(options.pop("stall_timeout", STALL_TIMEOUT))
    target, owned = client_or_address, []
    if not isinstance(target, Client):
        owned.append(target := _client(target, options))
    elif options:
        raise TypeError(f"{', '.join(options)} cannot apply to a Client that already exists")
    try:
        team = workers_of(target, stall_timeout)
        team.watchdog.patience = stall_timeout
        if team.addresses():  # A batch queue may not have granted any workers yet.
            team.roster()
    except BaseException:
        for client in owned:
            client.close()
        raise
    return Cluster(team, owned)


def _client(target: Any, options: dict[str, Any]) -> Client:
    if isinstance(target, os.PathLike) or (isinstance(target, str) and ":" not in target):
        target = _address_in(Path(target))
    elif hasattr(target, "scheduler_address"):
        return Client(target, **options)
    elif not isinstance(target, str):
        raise TypeError(
            f"cannot connect to {target!r}; pass a Client, a cluster, an address or a file"
        )
    timeout = options.get("timeout") or dask.config.get("distributed.comm.timeouts.connect")
    made = Future[Client]()

    def make() -> None:
        try:
            made.set_result(Client(target, **options))
        except BaseException as error:
            made.set_exception(error)

    # Dask's own time-out does not cover a port that accepts the connection and then says nothing.
    threading.Thread(target=make, daemon=True).start()
    try:
        return made.result(parse_timedelta(timeout) + _GRACE_SECONDS)
    except BaseException as error:
        made.add_done_callback(lambda late: None if late.exception() else late.result().close())
        if not isinstance(error, OSError):
            raise
        raise ConnectionError(
            f"cannot connect to {target} "
            f"({str(error.__cause__ or error) or 'it does not answer'}); check that its scheduler "
            "is running, and with TLS that this client has its certificate"
        ) from error


def _address_in(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no scheduler file {os.fspath(path)!r}; "
            "an address needs its port, as in tcp://host:8786"
        )
    for _ in range(10):
        try:
            return str(json.loads(path.read_bytes())["address"])
        except (ValueError, KeyError, TypeError):
            time.sleep(0.05)  # The scheduler may still be writing the file.
    raise ValueError(f"{path} holds no address; pass the file of `dask scheduler --scheduler-file`")
