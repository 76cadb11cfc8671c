"""What an algorithm is written against, so that it runs in this process or across workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from typing import Any, Protocol, TypeAlias, TypeVar

from multigpu.backend.protocol import Array, BackendName
from multigpu.runtime.execution.placement import Resources
from multigpu.runtime.monitoring.telemetry import NO_WORK, Work

Handle: TypeAlias = Any
"""A value that a plan will compute, or has stored. It can be passed to calls, alone or in lists."""
Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Result = TypeVar("Result")

CLIENT = "client"
"""The holder of data that is not on any worker."""

UNLIMITED = 2**62

CHECKED_BYTES = 2**28
"""Smaller needs are not worth asking the device about beforehand."""


@dataclass(frozen=True)
class Source:
    """An input array: each chunk's handle and holder, by its place in the grid."""

    chunks: Chunks
    blocks: dict[tuple[int, ...], tuple[Handle, str]]

    @cached_property
    def edges(self) -> list[list[int]]:
        """Where the chunks start and end along each axis."""
        return [list(accumulate(sizes, initial=0)) for sizes in self.chunks]

    @classmethod
    def whole(cls, array: Array, holder: str) -> Source:
        return cls(tuple((size,) for size in array.shape), {(0,) * array.ndim: (array, holder)})


def grid(chunks: Chunks) -> list[tuple[int, ...]]:
    """The places of an array's chunks, in C order."""
    return list(product(*(range(len(sizes)) for sizes in chunks)))


class Plan(Protocol):
    resources: Resources
    backend_name: BackendName
    workers: Sequence[str]
    capacity: int
    """The bytes that any of the workers can store on its device."""

    def source(self, array: Array) -> Source:
        """Make an operand available to calls."""

    def compute(self, values: Sequence[Any]) -> list[Handle]:
        """Make the values of delayed objects and futures available to calls, or plain ones."""

    def send(self, value: object, *, to: str) -> Handle:
        """Hand a worker a value that the caller holds."""

    def lend(self, x: Array, *, to: str) -> Array:
        """A `Loan` of a host array if that is the best way to the worker, and else the array."""

    def holders(self, stored: Sequence[Handle]) -> list[str]:
        """Where each result of an earlier plan is now."""

    def reserve(self, needs: Mapping[str, int], at_once: int | None = None) -> bool:
        """Raise `OutOfMemoryError` unless each worker has that many bytes free.

        Given `at_once`, all but that many may spill to the host. Returns whether none need to.
        """

    def call(
        self,
        function: Callable[..., Any],
        *args: object,
        on: str,
        work: Work | None = NO_WORK,
        priority: int = 0,
        movable: bool = False,
    ) -> Handle:
        """``function(backend, *args)`` as one task. Only a pure function may be `movable`.

        Without `work` the task is left out of traces.
        """

    def loop(
        self,
        function: Callable[..., Any],
        args: Mapping[str, Sequence[object]],
        work: Work | None = NO_WORK,
    ) -> list[Handle]:
        """``function(backend, communicator, *args[worker])`` on all those workers at once.

        It runs at the next `finish`. Earlier calls finish before it starts, since a worker that is
        inside it runs nothing else.
        """

    def inline(self, function: Callable[..., Any], *args: object) -> Handle:
        """``function(*args)``, evaluated inside the task that takes it."""

    def as_chunks(self, handles: Sequence[Handle], chunks: Chunks) -> list[Handle]:
        """Declare that these calls, which no other reads, give an array's chunks in C order."""

    def finish(self, handles: Sequence[Handle]) -> list[Handle]:
        """Run the calls, raise their errors, and keep these results where they are."""

    def stage(self, handles: Sequence[Handle]) -> list[Handle]:
        """`finish`, after which further calls take only finished results."""

    def fetch(self, stored: Sequence[Handle]) -> list[Any]:
        """Small finished results, for the caller."""
