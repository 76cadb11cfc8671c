"""Warnings that point at the caller's line, however deep they arise."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_held: ContextVar[dict[type[Warning], str] | None] = ContextVar("warnings", default=None)


@contextmanager
def held_back() -> Iterator[dict[type[Warning], str]]:
    """Keep the first warning of each kind instead, for a worker to pass on to its caller."""
    held: dict[type[Warning], str] = {}
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if (held := _held.get()) is not None:
        held.setdefault(category, message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("multigpu."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
