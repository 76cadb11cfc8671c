"""Who owns what: a matrix as block columns, dealt to the workers in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from multigpu.backend.protocol import BackendName

_COLUMNS_PER_WORKER = {"cpu": 512, "cuda": 4096}
"""With fewer columns each, another worker costs more in scheduling than it saves."""
TAIL = 8192
"""A lone GPU takes about this many last columns as one panel: their steps would be too short to
hide the scheduler, and cuSOLVER alone is as fast at that size."""
_CHUNK_BYTES = {"cpu": 2**26, "cuda": 2**30}


def chunk_count(nbytes: int, backend: BackendName, workers: int) -> int:
    """Equally many for each worker, of a size that the backend works well on."""
    return workers * -(-nbytes // (_CHUNK_BYTES[backend] * workers))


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
        *,
        wide_tail: bool = True,
    ) -> Layout:
        """Over all `workers` if `block` is given, and otherwise over as many as are worth using."""
        if block is not None:
            return cls.cyclic(shape, block, workers)
        workers = workers[: max(1, shape[1] // _COLUMNS_PER_WORKER[backend])]
        layout = cls.cyclic(shape, default_width(backend, shape[1], len(workers)), workers)
        if wide_tail and backend == "cuda" and len(layout.workers) == 1:
            tail = range(max(1, min(shape) - TAIL + 1), min(shape))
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

    def shares(self, indices: Iterable[int]) -> dict[str, list[int]]:
        """These columns, by owner."""
        shares: dict[str, list[int]] = {}
        for j in indices:
            shares.setdefault(self.owner(j), []).append(j)
        return shares

    def needs(self, nbytes: Callable[[int], int], extra: int = 0) -> dict[str, int]:
        """Each worker's bytes, from each column's."""
        return {
            w: extra + sum(map(nbytes, own)) for w, own in self.shares(range(self.count)).items()
        }

    def rounds(self, nbytes: Callable[[int], int], capacity: int) -> list[range]:
        """Runs of columns that fill at most half of each worker's capacity, where it can be.

        Dask spills what was used longest ago, so such a run stays while others stream past it.
        """
        starts, held = [0], dict[str, int]()
        for j in range(self.count):
            worker = self.owner(j)
            if worker in held and held[worker] + nbytes(j) > capacity // 2:
                starts, held = [*starts, j], {}
            held[worker] = held.get(worker, 0) + nbytes(j)
        return [range(*ends) for ends in pairwise([*starts, self.count])]
