"""Who owns what: a matrix as block columns, dealt to the workers in turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from multigpu.backend.protocol import BackendName

_COLUMNS_PER_WORKER = {"cpu": 512, "cuda": 4096}
"""With fewer columns each, another worker costs more in scheduling than it saves."""
_TAIL = 8192
"""A lone GPU takes about this many last columns as one panel: their steps would be too short to
hide the scheduler, and cuSOLVER alone is as fast at that size."""


def default_width(backend: BackendName, n: int, workers: int) -> int:
    if backend == "cuda":
        # Wider panels mean fewer tasks, but balance several workers less well.
        return 4096 if workers == 1 and n >= 40960 else 2048
    return 256 if n < 4096 else 512


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    edges: tuple[int, ...]
    """Block column j spans columns edges[j] to edges[j + 1]."""
    workers: tuple[str, ...]

    @classmethod
    def cyclic(cls, shape: tuple[int, int], width: int, workers: Sequence[str]) -> Layout:
        """Columns of `width`; one of them ends where the diagonal does."""
        diagonal, columns = min(shape), shape[1]
        edges = (*range(0, diagonal, width), *range(diagonal, columns, width), columns)
        return cls(shape, edges, tuple(workers[: max(1, len(edges) - 1)]))

    @classmethod
    def choose(
        cls,
        shape: tuple[int, int],
        backend: BackendName,
        workers: Sequence[str],
        block: int | None = None,
    ) -> Layout:
        """Over all `workers` if `block` is given, and otherwise over as many as are worth using."""
        if block is not None:
            return cls.cyclic(shape, block, workers)
        workers = workers[: max(1, shape[1] // _COLUMNS_PER_WORKER[backend])]
        layout = cls.cyclic(shape, default_width(backend, shape[1], len(workers)), workers)
        if backend == "cuda" and len(layout.workers) == 1:
            tail = range(max(1, min(shape) - _TAIL + 1), min(shape))
            return replace(layout, edges=tuple(edge for edge in layout.edges if edge not in tail))
        return layout

    @property
    def count(self) -> int:
        return len(self.edges) - 1

    @property
    def panels(self) -> int:
        """How many block columns meet the diagonal."""
        return self.edges.index(min(self.shape))

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in pairwise(self.edges))

    def span(self, j: int) -> slice:
        return slice(self.edges[j], self.edges[j + 1])

    def owner(self, j: int) -> str:
        return self.workers[j % len(self.workers)]

    def columns_of(self, worker: str) -> range:
        return range(self.workers.index(worker), self.count, len(self.workers))
