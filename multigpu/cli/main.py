"""Exit codes and error messages."""

from __future__ import annotations

import errno
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

import multigpu as mg
from multigpu.cli.arguments import BAD_INPUT, parse

FAILED, INTERRUPTED, TERMINATED = 1, 130, 143

_FAILURES = np.linalg.LinAlgError, RuntimeError, MemoryError, ImportError
_REFUSALS = ValueError, TypeError, OSError
_DISK_FAULTS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO


class _Terminated(KeyboardInterrupt):
    """As a batch system's SIGTERM."""


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with _tidy_when_terminated():
            arguments.run(arguments)
    except KeyboardInterrupt as stop:
        terminated = isinstance(stop, _Terminated)
        print(f"multigpu: {'terminated' if terminated else 'interrupted'}", file=sys.stderr)
        return TERMINATED if terminated else INTERRUPTED
    except Exception as error:
        refused = isinstance(error, _REFUSALS)
        lines = str(error).splitlines()
        if not (lines and (refused or isinstance(error, (*_FAILURES, mg.MultiGPUError)))):
            lines.insert(0, type(error).__name__ + ":" * bool(lines))
        print("multigpu:", *lines, file=sys.stderr)
        failed = isinstance(error, _FAILURES) or getattr(error, "errno", None) in _DISK_FAULTS
        return BAD_INPUT if refused and not failed else FAILED
    return 0
