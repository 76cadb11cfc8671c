"""Refusing an array that memory cannot hold, before any of it is made."""

from __future__ import annotations

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import CPU
from multigpu.errors import OutOfMemoryError
from multigpu.runtime.data.operands import is_dask, is_stored
from multigpu.runtime.execution.plan import CHECKED_BYTES, Plan


def check_host_room(needed: int) -> None:
    """The system grants more memory than it has, and kills the process that then uses it."""
    if needed > CHECKED_BYTES and needed > (free := CPU.memory().free):
        raise OutOfMemoryError(needed, free, "the host")


def check_room_to_compute(plan: Plan, x: Array) -> None:
    """Refuse a lazy operand that the plan's workers could not hold, even by spilling.

    One that is within their whole memory passes, since it may be a view of what they have.
    """
    if not is_dask(x) or (share := int(x.nbytes) // len(plan.workers)) <= CHECKED_BYTES:
        return
    local: Backend | None = getattr(plan, "backend", None)
    if not is_stored(x) and share > (sum(local.memory()) if local else plan.capacity):
        plan.reserve(dict.fromkeys(plan.workers, share), at_once=0)
