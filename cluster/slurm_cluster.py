"""Workers in Slurm jobs for a notebook, by dask-jobqueue, with TLS."""

from __future__ import annotations

import os
import re
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dask
import keyfile
import roles

# Importing dask-jobqueue makes an interrupt exit Python, where it should only stop the work.
_on_interrupt = signal.getsignal(signal.SIGINT)
try:
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob
finally:
    if signal.getsignal(signal.SIGINT) is not _on_interrupt:
        signal.signal(signal.SIGINT, _on_interrupt)

_COMMANDS = {"cuda": "dask cuda worker", "cpu": "distributed.cli.dask_worker"}


def _quoted(path: str | Path) -> str:
    """For the shell. A variable at its start, as in "$TMPDIR/dask", is the node's to expand."""
    text = os.path.expanduser(path)
    if variable := re.match(r"\$(\w+|\{\w+\})", text):
        return f'"{variable[0]}"{shlex.quote(text[variable.end() :])}'
    return shlex.quote(text)


class _Job(SLURMJob):
    """dask-jobqueue puts paths into its script unquoted."""

    def __init__(self, scheduler: str, *, security: object = None, **options: Any) -> None:
        # The key's path is left out here, and comes through the environment.
        if os.path.isfile(options["python"]):  # else a command, such as "apptainer exec ..."
            options["python"] = _quoted(options["python"])
        for name in ("local_directory", "interface"):
            if options.get(name):
                options[name] = _quoted(options[name])
        if logs := options.pop("log_directory", None):
            logs = Path(logs).expanduser().absolute()
            if set(str(logs)) & set('"\\%\n'):
                raise ValueError(f"Slurm cannot log to {logs}; choose a plainer name")
            logs.mkdir(parents=True, exist_ok=True)
            output = f'--output="{logs}/multigpu-%j.out"'
            options["job_extra_directives"] = [output, *options["job_extra_directives"]]
        if not options["interface"]:  # as `roles.worker_host`, but on the node
            host = urlsplit(scheduler).hostname
            code = f"from distributed.utils import get_ip; print(get_ip({host!r}))"
            own = f'"$({options["python"]} -c {shlex.quote(code)})"'
            options["worker_extra_args"] = ["--host", own, *options["worker_extra_args"]]
        super().__init__(scheduler, **options)


class SlurmWorkers(SLURMCluster):
    """A `dask_jobqueue.SLURMCluster` for `mg.connect`. It submits nothing until `scale`.

    Parameters
    ----------
    workers
        In each job, which takes one node. On the GPU, the number of GPUs that it asks for.
    cores, memory
        Of each job; `memory` is text such as "64GB".
    backend
        "cuda" or "cpu".
    interface
        The network of the scheduler and the workers. By default that of this host's name.
    key_folder
        Where the key lies until the cluster closes. The nodes must see it at the same path.
    **options
        Of `SLURMCluster`, such as `queue`, `account`, `walltime` and `log_directory`.
    """

    job_cls: Any = _Job

    def __init__(
        self,
        workers: int,
        *,
        cores: int,
        memory: str,
        backend: str = "cuda",
        interface: str | None = None,
        key_folder: str | Path = "~",
        **options: Any,
    ) -> None:
        self._key = ExitStack()
        if backend not in ("cuda", "cpu"):
            raise ValueError(f"backend must be 'cuda' or 'cpu', not {backend!r}")
        for name, value in (("workers", workers), ("cores", cores)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive whole number, not {value!r}")
        interface = interface or dask.config.get("jobqueue.slurm.interface", None)

        def given(name: str) -> Any:
            """The caller's value, or else that of the site's jobqueue.yaml."""
            return options.pop(name, None) or dask.config.get(f"jobqueue.slurm.{name}", None) or ()

        scheduler = {"dashboard": False, "dashboard_address": roles.HTTP_ADDRESS}
        scheduler |= dict(given("scheduler_options"))
        if not {"host", "interface"} & set(scheduler):
            scheduler["host"] = roles.scheduler_host(interface)
        with (
            ExitStack() as stack,
            dask.config.set({} if scheduler["dashboard"] else roles.NO_PAGES),
        ):
            folder = Path(key_folder).expanduser()
            key = stack.enter_context(keyfile.temporary(keyfile.generate(), folder))
            variables = roles.server_environment(key)
            directives = list(given("job_extra_directives"))
            if backend == "cpu":
                variables |= roles.blas_threads(cores, workers)
            elif not any(d.startswith(("--gpus", "--gres=gpu", "-G")) for d in directives):
                directives.append(f"--gpus-per-node={workers}")
            exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
            super().__init__(
                cores=workers,  # a thread for each worker
                processes=workers,
                job_cpu=cores,
                memory=memory,
                interface=interface,
                protocol="tls",
                security=keyfile.security(key),
                scheduler_options=scheduler,
                python=given("python") or sys.executable,
                worker_command=_COMMANDS[backend],
                worker_extra_args=[*roles.HTTP_FLAGS, *given("worker_extra_args")],
                job_extra_directives=["--nodes=1", *directives],
                job_script_prologue=[*given("job_script_prologue"), *exports],
                **options,
            )
            self._key = stack.pop_all()

    async def _close(self) -> None:
        with self._key:
            await super()._close()
