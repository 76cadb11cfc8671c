"""The cluster that a command runs on."""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import multigpu as mg
from multigpu.runtime.cluster.cluster import workers_for
from multigpu.runtime.monitoring.formatting import describe_devices


@contextmanager
def cluster_for(arguments: Namespace) -> Iterator[mg.Cluster]:
    if arguments.scheduler is None:
        with mg.start(arguments.workers, backend=arguments.backend) as cluster:
            workers_for(cluster, arguments.command).run_where_possible(_hush)
            yield cluster
        return
    with mg.connect(arguments.scheduler) as cluster:
        if arguments.backend not in ("auto", cluster.backend):
            raise ValueError(
                f"that cluster's backend is {cluster.backend}, not {arguments.backend}"
            )
        with cluster.using(arguments.workers) if arguments.workers else nullcontext():
            yield cluster


def _hush() -> None:
    """When an error ends a command, Dask would warn of each task that was still running."""
    logging.getLogger("distributed.worker.state_machine").setLevel(logging.ERROR)


def describe(cluster: mg.Cluster) -> str:
    return describe_devices(cluster.devices)
