"""Run one command on a cluster with TLS that lasts as long as it does, by SSH or in a Slurm job."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Thread
from typing import IO

import dask
import keyfile
import roles
from distributed import Scheduler, SpecCluster
from node import ANNOUNCEMENT
from processes import add_worker_options, child, port, positive, run_program, say

Links = dict[str, Popen[bytes]]
"""The ssh and srun processes, by name."""


def _parse() -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    where, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    where.add_argument("--hosts", metavar="A,B", help="where ssh starts workers")
    where.add_argument("--slurm", action="store_true", help="on every node of this allocation")
    add_worker_options(parser)
    add("--ssh", default="ssh", metavar="COMMAND", help="ssh, with any options of yours")
    add("--python", default=sys.executable, help="on the hosts; default: this one's path")
    add("--recipes", default=Path(__file__).absolute().parent, help="this folder, on the hosts")
    add("--port", type=port, default=0, help="the scheduler's; default: any that is free")
    add("--timeout", type=positive, default=300, help="seconds for all workers to join (300)")
    add("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if arguments.slurm:
        if "SLURM_JOB_NUM_NODES" not in os.environ:
            parser.error("--slurm needs an allocation; use sbatch or salloc")
        arguments.size = int(os.environ["SLURM_JOB_NUM_NODES"])
    else:
        arguments.hosts = hosts = [host.strip() for host in arguments.hosts.split(",")]
        if "" in hosts or len(set(hosts)) < len(hosts):
            parser.error("--hosts takes each host once, with commas between them")
        arguments.size = len(hosts)
    return arguments


def _link_commands(arguments: Namespace, address: str) -> dict[str, list[str]]:
    node = [arguments.python, str(Path(arguments.recipes, "node.py")), "tethered", address]
    for name in ("backend", "workers", "interface", "worker_options"):
        if value := getattr(arguments, name):
            node.append(f"--{name.replace('_', '-')}={value}")
    if not arguments.slurm:
        ssh = [*shlex.split(arguments.ssh), "-T", "-oBatchMode=yes", "-oServerAliveInterval=15"]
        return {f"ssh {host}": [*ssh, "--", host, shlex.join(node)] for host in arguments.hosts}
    srun = ["srun", f"--nodes={arguments.size}", f"--ntasks={arguments.size}"]
    srun += ["--ntasks-per-node=1", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    return {"srun": [*srun, "--input=all", "--kill-on-bad-exit", *node]}


def _relay(output: IO[bytes], announced: list[int]) -> None:
    """Standard output is the command's alone, so what the hosts print goes to standard error."""
    for line in output:
        _, found, rest = line.partition(ANNOUNCEMENT.encode())
        if found and (count := rest.strip().partition(b" ")[0]).isdigit():
            announced.append(int(count))
        else:
            sys.stderr.write(line.decode(errors="replace"))


def _link(stack: ExitStack, command: Sequence[str], pem: bytes, counts: list[int]) -> Popen[bytes]:
    link = stack.enter_context(child(command, stdin=PIPE, stdout=PIPE, bufsize=0))
    assert link.stdin and link.stdout
    Thread(target=_relay, args=(link.stdout, counts), daemon=True).start()
    with suppress(BrokenPipeError):  # its exit status is reported
        link.stdin.write(pem)
    return link


def _await_workers(
    arguments: Namespace, scheduler: Scheduler, links: Links, counts: list[int]
) -> None:
    deadline = time.monotonic() + arguments.timeout
    while len(counts) < arguments.size or len(scheduler.running) < sum(counts):
        for name, link in links.items():
            if link.poll() is not None:
                raise RuntimeError(
                    f"{name} ended with status {link.returncode} before its workers joined; "
                    f"see its messages above, and check that it can reach {scheduler.address}"
                )
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"after {arguments.timeout} s, {len(counts)} of {arguments.size} hosts have "
                f"answered and {len(scheduler.running)} workers have joined; check that the hosts "
                f"can reach {scheduler.address}, or change --interface or --timeout"
            )
        time.sleep(0.1)


def _await_command(command: Popen[bytes], links: Links) -> int:
    links = dict(links)
    while command.poll() is None:
        for name in [name for name, link in links.items() if link.poll() is not None]:
            say(f"{name} ended with status {links.pop(name).returncode}; its workers are lost")
        if not links:
            raise RuntimeError("no workers are left, so the command is stopped")
        time.sleep(0.1)
    return command.returncode


def main() -> int:
    arguments = _parse()
    roles.check_command(arguments.command)
    # A batch script runs on its allocation's first node; salloc's shell may run elsewhere.
    if arguments.slurm and arguments.size == 1 and "SLURMD_NODENAME" in os.environ:
        arguments.interface = arguments.interface or "lo"
    host, pem = roles.scheduler_host(arguments.interface), keyfile.generate()
    with ExitStack() as stack:
        key = stack.enter_context(keyfile.temporary(pem))
        stack.enter_context(dask.config.set(roles.NO_PAGES))
        security = keyfile.security(key)
        options = {"host": host, "port": arguments.port, "protocol": "tls", "security": security}
        options |= {"dashboard": False, "dashboard_address": roles.HTTP_ADDRESS}
        spec = {"cls": Scheduler, "options": options}
        try:
            cluster = SpecCluster(scheduler=spec, security=security, silence_logs="error")
        except RuntimeError as error:
            cause = error.__cause__ and error.__cause__.__cause__
            raise RuntimeError(
                f"no scheduler on {host}:{arguments.port}: {cause or error}"
            ) from error
        scheduler, address = stack.enter_context(cluster).scheduler, cluster.scheduler_address
        counts: list[int] = []
        links = {
            name: _link(stack, command, pem, counts)
            for name, command in _link_commands(arguments, address).items()
        }
        for link in links.values():  # all hosts stop together, and only then are waited for
            stack.callback(link.stdin.close)  # type: ignore[union-attr]
        _await_workers(arguments, scheduler, links, counts)
        say(f"{sum(counts)} {arguments.backend} workers have joined {address}")
        command = roles.client_command(arguments.command, address)
        with child(command, env=roles.client_environment(key, address)) as running:
            return _await_command(running, links)


if __name__ == "__main__":
    run_program(main)
