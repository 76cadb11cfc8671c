"""The checks' client: solve across the workers, then try each of their ports without the key."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import sys
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from distributed import Client, Security

import multigpu as mg


def solve(cluster: mg.Cluster) -> None:
    rng = np.random.default_rng(0)
    a, x = rng.random((300, 300)) + 300 * np.eye(300), rng.random(300)
    np.testing.assert_allclose(mg.to_numpy(mg.solve(mg.asarray(a), a @ x, block=32)), x, atol=1e-12)
    assert all(worker["received"]["host"] for worker in cluster.snapshot()["workers"])


def listeners(with_nanny: bool) -> list[tuple[str, int]]:
    """Where this process listens, leaving out HTTP servers on loopback that serve no page."""
    own, parents = _listening(os.getpid()), _listening(os.getppid())
    # A scheduler started by salloc inherits salloc's own socket.
    return [
        port
        for port in (own | parents if with_nanny else own - parents)
        if not _is_empty_http(*port)
    ]


def _listening(pid: int) -> set[tuple[str, int]]:
    sockets = psutil.Process(pid).net_connections() if pid else []
    return {(s.laddr[0], s.laddr[1]) for s in sockets if s.status == psutil.CONN_LISTEN}


def _is_empty_http(host: str, port: int) -> bool:
    def status(page: str) -> int:
        web = HTTPConnection(host, port, timeout=20)
        web.request("GET", page)
        return web.getresponse().status

    try:
        pages = ("/health", "/metrics", "/json/identity.json", "/info/main/logs.html")
        return host == "127.0.0.1" and all(status(page) == 404 for page in pages)
    except ConnectionError:
        return False


async def listeners_aside(with_nanny: bool) -> list[tuple[str, int]]:
    """The server's own loop has to answer the requests."""
    return await asyncio.to_thread(listeners, with_nanny)


def is_refused(host: str, port: int, security: Security | None) -> bool:
    """This client accepts any server, so only the server can end the exchange."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if security:
        context = security.get_connection_args("client")["ssl_context"]
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection((host, port), timeout=20) as plain:
        try:
            with context.wrap_socket(plain) as secure:
                return not secure.recv(1)  # Dask greets whom it accepts
        except (ssl.SSLError, ConnectionError):
            return True


def check_ports(client: Client) -> None:
    ports = client.run_on_scheduler(listeners_aside, False)
    workers: dict[str, Any] = client.run(listeners_aside, True)
    ports = {tuple(port) for some in (ports, *workers.values()) for port in some}
    assert len(ports) == 1 + 2 * len(workers), ports  # a scheduler; each worker and its nanny
    stranger = Security.temporary()
    for host, port in sorted(ports):
        assert host not in ("0.0.0.0", "::"), f"port {port} listens on every interface"
        assert not is_refused(host, port, client.security), f"{host}:{port} refuses the key"
        assert is_refused(host, port, None), f"{host}:{port} asks for no certificate"
        assert is_refused(host, port, stranger), f"{host}:{port} takes any certificate"


def key_mode() -> int:
    return Path(Security().tls_worker_key).stat().st_mode & 0o777


def check(cluster: mg.Cluster, hosts: list[str]) -> None:
    """`hosts` names each worker's."""
    cluster.client.wait_for_workers(len(hosts), timeout=120)
    assert sorted(worker["host"] for worker in cluster.devices) == hosts, cluster.devices
    assert set(cluster.client.run(key_mode).values()) == {0o600}
    solve(cluster)
    check_ports(cluster.client)
    print("probe passed on", cluster.client.scheduler.address)


if __name__ == "__main__":
    with mg.connect(os.environ["DASK_SCHEDULER_ADDRESS"]) as connected:
        check(connected, sys.argv[1:])
