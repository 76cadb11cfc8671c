"""One rank of an 8 x 8 grid at full size on the real GPU, with waits in place of collectives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.harness import Timing, free_gpu_memory, measure, row
from benchmarks.projection import stand_in
from benchmarks.projection.cases import LONE, LONE_RANK, Case, Ranks
from benchmarks.projection.links import Collective
from benchmarks.projection.pivots import Pivots
from benchmarks.projection.transports import LoneNccl
from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import cuda_backend


class _Forgiving:
    """A backend whose `potrf` succeeds on the noise that stands in for the peers' data."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def potrf(self, a: Array) -> Callable[[], int | None]:
        return self._backend.potrf(stand_in.made_definite(a))


def _timed(case: Case) -> Timing:
    backend, ranks = _Forgiving(cuda_backend()), Ranks(case)
    chunks = ranks.chunks(LONE_RANK, stand_in.noise)

    def launch(call: Collective, filled: Sequence[Array]) -> None:
        stand_in.wait(case.links.seconds(call), call.ctas, filled)

    def run() -> None:
        transport = LoneNccl(backend, LONE_RANK, ranks.size, launch, Pivots(case.n), None)
        ranks.run(LONE_RANK, backend, transport, chunks)

    return measure(run, repeats=3 if case.method == "Cholesky" else 2)


def on_gpu() -> Iterator[dict]:
    for work, case in LONE.items():
        yield row(work, _timed(case), None, None)
        free_gpu_memory()
