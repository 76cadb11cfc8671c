"""`multigpu doctor`: whether this machine or a cluster can do the work, and if not what to mend."""

from __future__ import annotations

import json
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

import multigpu as mg
from multigpu.backend.protocol import Array, Backend
from multigpu.cli import transport
from multigpu.cli.installation import Finding, examine
from multigpu.cli.workers import cluster_for, describe
from multigpu.runtime.cluster.cluster import workers_for
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.formatting import counted
from multigpu.runtime.monitoring.telemetry import named

_LARGEST_ERROR = 1e-10
_SEE_LOGS = "mend what is listed above, or see the worker's log"


def run(arguments: Namespace) -> None:
    findings = []
    for finding in _findings(arguments):
        findings.append(finding)
        if not arguments.json:
            _show(finding)
    failed = [finding.name for finding in findings if finding.status == "failed"]
    if arguments.json:
        print(json.dumps({"ok": not failed, "checks": [f._asdict() for f in findings]}))
    if failed:
        raise RuntimeError(f"{counted(len(failed), 'check')} failed: {', '.join(failed)}")


def _show(finding: Finding) -> None:
    start = f"{finding.status:8}{finding.name:13}  "
    indent = " " * len(start)
    print(
        textwrap.fill(start + finding.detail, 100, subsequent_indent=indent, break_on_hyphens=False)
    )
    print(f"{indent}fix: {finding.fix}\n" * bool(finding.fix), end="", flush=True)


def _findings(arguments: Namespace) -> Iterator[Finding]:
    # The client of another cluster needs no GPU.
    yield from examine("cpu" if arguments.scheduler else arguments.backend)
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(cluster_for(arguments))
            devices = cluster.devices[: arguments.workers]
            yield Finding("cluster", "ok", describe(cluster))
            if arguments.scheduler:
                yield from _hosts(cluster, devices)
        except Exception as error:
            fix = "check the address, and that the scheduler and its workers run"
            yield _failure("cluster", error, fix if arguments.scheduler else _SEE_LOGS)
            return
        for device in devices:
            yield _worker(cluster, device)
        yield from _transport(cluster, devices)
        if len(devices) > 1:
            yield _solve(len(devices))


def _failure(name: str, error: Exception, fix: str = _SEE_LOGS) -> Finding:
    return Finding(name, "failed", " ".join(f"{type(error).__name__}: {error}".split()), fix)


def _hosts(cluster: mg.Cluster, devices: list[dict[str, str]]) -> Iterator[Finding]:
    hosts = {device["host"]: device["address"] for device in devices}
    answers = workers_for(cluster, "doctor").run(examine, cluster.backend, on=[*hosts.values()])
    for host, address in hosts.items():
        for name, *rest in answers[address]:
            yield Finding(f"{name} on {host}", *rest)


def _system(n: int) -> tuple[Array, Array]:
    """Return a matrix that needs pivoting, and a right-hand side whose solution is all ones."""
    a = np.random.default_rng(0).uniform(-1, 1, (n, n)) + n * np.eye(n)[::-1]
    return a, a.sum(axis=1)


@named("exercise")
def _exercise(backend: Backend) -> float:
    """Use the libraries, and on a GPU the compiler too, and return the largest error."""
    ones = (
        mg.solve(*map(backend.asarray, _system(16))),
        mg.solve_tridiagonal(1, 4, 1, backend.asarray(np.array([5.0, 6, 6, 5]))),
        mg.expm(backend.asarray(np.array([[0.0, 1], [0, 0]])))[0],
    )
    return float(np.abs(np.concatenate([mg.to_numpy(x) for x in ones]) - 1).max())


def _worker(cluster: mg.Cluster, device: dict[str, str]) -> Finding:
    def build(plan: Plan) -> float:
        return plan.fetch(plan.finish([plan.call(_exercise, on=device["address"])]))[0]

    name = f"worker {device['worker']}"
    try:
        error = ClusterExecutor(workers_for(cluster, "doctor")).run("doctor", build)
    except Exception as fault:
        return _failure(name, fault)
    detail = f"{device['device']} on {device['host']}: three small problems, error {error:.0e}"
    if not error <= _LARGEST_ERROR:
        return Finding(name, "failed", detail, "do not use this device; test its memory")
    return Finding(name, "ok", detail)


def _transport(cluster: mg.Cluster, devices: list[dict[str, str]]) -> list[Finding]:
    try:
        return transport.examine(cluster, devices)
    except Exception as fault:
        fix = "let the workers reach each other's ports"
        if cluster.backend == "cuda":
            fix += "; NCCL_DEBUG=WARN on the workers shows NCCL's reasons"
        return [_failure("transport", fault, fix)]


def _solve(workers: int) -> Finding:
    """Check one small factorization that is spread over all the workers."""
    try:
        a, b = _system(16 * workers)
        error = np.abs(mg.to_numpy(mg.solve(mg.asarray(a), b, block=16)) - 1).max()
    except Exception as fault:
        return _failure("solve", fault)
    detail = f"one system across {counted(workers, 'worker')}, error {error:.0e}"
    if not error <= _LARGEST_ERROR:
        return Finding("solve", "failed", detail, "mend what is listed above, or use one worker")
    return Finding("solve", "ok", detail)
