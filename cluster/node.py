"""One host's part in a cluster with TLS: make the key, schedule, work, or run a command."""

from __future__ import annotations

import argparse
import os
import shlex
import socket
import sys
from argparse import Namespace
from pathlib import Path
from select import select
from subprocess import DEVNULL
from typing import NoReturn

import keyfile
import roles
from dask.system import CPU_COUNT
from processes import add_worker_options, child, port, positive, run_program

ANNOUNCEMENT = "multigpu-workers"
_END_OF_KEY = b"-----END CERTIFICATE-----\n"


def make_key(arguments: Namespace) -> int:
    try:
        keyfile.write(arguments.key, keyfile.generate(arguments.days))
    except FileExistsError:
        raise FileExistsError(f"{arguments.key} exists; remove it to make a new key") from None
    except OverflowError:
        raise ValueError(f"{arguments.days} days is beyond the calendar; ask for fewer") from None
    return 0


def schedule(arguments: Namespace) -> NoReturn:
    environment = {**os.environ, **roles.server_environment(arguments.key)}
    where = "--host", roles.scheduler_host(arguments.interface), "--port", str(arguments.port)
    command = [*roles.DASK, "scheduler", "--protocol", "tls", *where, *roles.HTTP_FLAGS]
    os.execve(command[0], command, environment)


def _workers(arguments: Namespace, key: Path) -> tuple[int, list[str], dict[str, str]]:
    environment = {**os.environ, **roles.server_environment(key)}
    count = roles.count_workers(arguments.backend, arguments.workers)
    command = roles.worker_command(arguments.address, arguments.backend, count, arguments.interface)
    if arguments.backend == "cpu":
        environment = {**roles.blas_threads(CPU_COUNT, count), **environment}
    return count, [*command, *shlex.split(arguments.worker_options)], environment


def work(arguments: Namespace) -> NoReturn:
    _, command, environment = _workers(arguments, arguments.key)
    os.execve(command[0], command, environment)


def work_tethered(arguments: Namespace) -> int:
    """The key comes on standard input, and the workers last until that closes."""
    pem = b""
    while not pem.endswith(_END_OF_KEY):
        if not (line := sys.stdin.buffer.readline()):
            raise ValueError("no key came on standard input; ssh must not be given -n or -t")
        pem += line
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "warning")
    with keyfile.temporary(pem) as key:
        count, command, environment = _workers(arguments, key)
        with child(command, env=environment, stdin=DEVNULL) as workers:
            print(ANNOUNCEMENT, count, socket.gethostname(), flush=True)
            while workers.poll() is None:
                if select([sys.stdin], [], [], 0.2)[0] and not os.read(0, 4096):
                    return 0
            return workers.returncode


def run(arguments: Namespace) -> NoReturn:
    environment = roles.client_environment(arguments.key, arguments.address)
    roles.check_command(arguments.command)
    command = roles.client_command(arguments.command, arguments.address)
    os.execvpe(command[0], command, environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True, metavar="PART")
    commands = {}
    for name, function, summary in (
        ("key", make_key, "Write a new key file."),
        ("scheduler", schedule, "Run the scheduler."),
        ("workers", work, "Run this host's workers."),
        ("run", run, "Run a command on the cluster."),
        ("tethered", work_tethered, "Run this host's workers for launch.py."),
    ):
        part = parts.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        commands[name] = part
        part.set_defaults(function=function)
        if name != "tethered":
            part.add_argument("key", type=Path, metavar="KEY.pem")
        if name not in ("key", "scheduler"):
            part.add_argument("address", metavar="tls://HOST:PORT")
        if name in ("workers", "tethered"):
            add_worker_options(part)
    commands["key"].add_argument("--days", type=positive, default=365, help="default: 365")
    commands["scheduler"].add_argument("--port", type=port, default=8786, help="default: 8786")
    commands["scheduler"].add_argument("--interface", help="default: that of this host's name")
    commands["run"].add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    return int(arguments.function(arguments))


if __name__ == "__main__":
    run_program(main)
