"""What the recipes' programs share: options, one-line errors, and children that never linger."""

from __future__ import annotations

import signal
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from subprocess import Popen, TimeoutExpired
from typing import Any, NoReturn

import psutil

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_STOP = 15


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise ArgumentTypeError(f"expected a port up to 65535, not {text!r}")
    return int(text)


def add_worker_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=("cuda", "cpu"), default="cuda", help="default: cuda")
    add("--workers", type=positive, metavar="N", help="CPU workers on a host; default: up to 4")
    add("--interface", metavar="NAME", help="the network to listen on, such as ib0")
    add("--worker-options", default="", metavar="FLAGS", help="further flags for Dask's workers")


def say(message: object) -> None:
    print(f"multigpu on {socket.gethostname()}: {message}", file=sys.stderr, flush=True)


def _leave(number: int, frame: object) -> NoReturn:
    for each in _SIGNALS:  # a second signal must not cut the clearing up short
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def run_program(main: Callable[[], int]) -> NoReturn:
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _leave)
    try:
        status = main()
    except (ValueError, OSError, RuntimeError) as error:
        say(error)
        status = 1 if isinstance(error, RuntimeError) else 2
    sys.exit(status if status >= 0 else 128 - status)


@contextmanager
def child(command: Sequence[str], **options: Any) -> Iterator[Popen[bytes]]:
    """On leaving, it is asked to stop: by closing its input if that is our pipe, or by SIGTERM.
    Whatever is left of it and its descendants after some seconds is killed."""
    process = Popen(command, **options)
    try:
        yield process
    finally:
        family = []
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
        if process.stdin:
            with suppress(BrokenPipeError):
                process.stdin.close()
        else:
            process.terminate()
        try:
            with suppress(TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        finally:
            for each in (process, *family):
                with suppress(psutil.Error):
                    each.kill()
            process.wait()
