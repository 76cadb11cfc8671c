"""cuSOLVERMp's Cholesky, LU and eigh in float64, on a grid of processes that this module starts.

`python -m benchmarks.cusolvermp --n 2048 --grid 2x2` runs this peer alone. The ranks only carry
out requests. The parent makes every decision, so they cannot disagree, and limits every wait.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Timing, free_gpu_memory
from multigpu.backend.cuda.driver import visible_gpus

Grid = tuple[int, int]
Span = tuple[int, int]

NAMES = "Cholesky", "LU"
BLOCKS = 1024, 2048, 512, 256
ON_SOCKETS = {"NCCL_NET": "Socket"}
"""This keeps NCCL off InfiniBand between ranks that share a GPU and pose as different hosts."""

# These are CUDA_R_64F, CUBLAS_FILL_MODE_LOWER and CUBLAS_OP_N.
_FLOAT64, _LOWER, _NOT_TRANSPOSED = 1, 0, 0
_WITH_VECTORS = ctypes.create_string_buffer(b"V")


class PeerError(RuntimeError):
    """cuSOLVERMp is missing, has failed, or has not answered in time."""


class Case(NamedTuple):
    """One factorization, to be tried with each of `blocks` in turn for about `budget` seconds.

    The first block size always gets its warm-up and one timed run, however long they take.
    """

    name: str
    n: int
    blocks: Sequence[int] = BLOCKS
    repeats: int = 3
    budget: float = 120
    warmed: bool = False
    """Whether an earlier case has been its warm-up."""


@dataclass
class Tuned(Timing):
    """The timing with `block`, which was the fastest of the block sizes in `tried`."""

    block: int = 0
    tried: tuple[int, ...] = ()

    @property
    def note(self) -> str:
        return f"the peer's block is {self.block}, the best of {', '.join(map(str, self.tried))}"


def matrix(name: str, n: int) -> Any:
    from benchmarks import matrices

    return matrices.definite(n) if name == "Cholesky" else matrices.Matrix(n, n, name == "eigh")


class Share(NamedTuple):
    """One rank's part of a block-cyclic matrix of order n. Ranks go down the grid's columns."""

    n: int
    block: int
    grid: Grid
    rank: int

    def spans(self, axis: int) -> list[Span]:
        """Return the ranges of the matrix's rows (axis 0) or columns that this rank holds."""
        place = self.rank // self.grid[0] if axis else self.rank % self.grid[0]
        starts = range(place * self.block, self.n, self.grid[axis] * self.block)
        return [(start, min(start + self.block, self.n)) for start in starts]

    def indices(self, axis: int) -> np.ndarray:
        return np.array([i for span in self.spans(axis) for i in range(*span)], dtype=np.int64)

    def build(self, tile: Callable[[Span, Span], Any], xp: Any) -> Any:
        """Return this rank's tiles in one column-major array of the library `xp`."""
        local = xp.empty((len(self.indices(0)), len(self.indices(1))), order="F")
        size = self.block
        for j, columns in enumerate(self.spans(1)):
            for i, rows in enumerate(self.spans(0)):
                local[i * size : (i + 1) * size, j * size : (j + 1) * size] = tile(rows, columns)
        return local


def join_vector(parts: Sequence[np.ndarray], n: int, block: int, grid: Grid) -> np.ndarray:
    """Return the vector whose parts are given by rank. It lies on the grid's first column."""
    x = np.full(n, np.nan)
    for rank in range(grid[0]):
        x[Share(n, block, grid, rank).indices(0)] = parts[rank]
    return x


def load() -> Any:
    """Return nvmath's bindings with the library loaded, or say how to install it."""
    try:
        from multigpu.backend.cuda.cusolvermp import bindings

        return bindings()
    except (ImportError, OSError, RuntimeError) as error:
        raise PeerError(
            f"cuSOLVERMp cannot be loaded ({str(error).strip()}); install multigpu's "
            "cusolvermp13 extra, or cusolvermp12"
        ) from error


class _Rank:
    """What one process holds. Its public methods are the requests that the parent can make."""

    def __init__(self, rank: int, grid: Grid, gpus: int, barrier: Barrier) -> None:
        # NCCL reads these once. All ranks are on this host, so it need listen only on loopback.
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
        if grid[0] * grid[1] > gpus:
            # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
            os.environ.update(ON_SOCKETS, NCCL_HOSTID=f"cusolvermp-rank-{rank}")
        import cupy

        self.rank, self.grid, self.barrier, self.xp = rank, grid, barrier, cupy
        self.device = cupy.cuda.Device(rank % gpus)
        self.device.use()
        self.mp = load()
        self.stream = cupy.cuda.Stream()
        self.handle = self.mp.create(self.device.id, self.stream.ptr)
        self.info = cupy.zeros(1, np.int32)
        self.descriptors: list[int] = []

    def start(self) -> bytes | None:
        """On rank 0, return the name of a new communicator."""
        from nccl.bindings import nccl

        return bytes(nccl.get_unique_id()) if self.rank == 0 else None

    def connect(self, name: bytes) -> None:
        from nccl.bindings import nccl

        p, q = self.grid
        self.communicator = nccl.comm_init_rank(p * q, bytearray(name), self.rank)
        self.device_grid = self.mp.create_device_grid(
            self.handle, self.communicator.handle, p, q, self.mp.GridMapping.COL_MAJOR
        )

    def prepare(self, name: str, n: int, block: int) -> None:
        """Build this rank's tiles, and the arguments of the factorization and of the solve."""
        from benchmarks.matrices import right_hand_side

        self.original = self.a = self.workspace = None
        free_gpu_memory()
        while self.descriptors:
            self.mp.destroy_matrix_desc(self.descriptors.pop())

        share = Share(n, block, self.grid, self.rank)
        self.original = share.build(matrix(name, n).block, self.xp)
        self.a = self.xp.empty(self.original.shape, order="F")
        self.b = self.xp.asarray(right_hand_side(n)[share.indices(0)])
        # The manual asks for a pivot per local row and a block more, and the samples for one per
        # local column. This length covers both.
        self.pivots = self.xp.zeros(n + block, np.int64)

        def operand(local: Any, columns: int) -> tuple[int, ...]:
            layout = n, columns, block, block, 0, 0, len(local)
            self.descriptors.append(self.mp.create_matrix_desc(self.device_grid, _FLOAT64, *layout))
            return local.data.ptr, 1, 1, self.descriptors[-1]

        a, b, pivots = operand(self.a, n), operand(self.b, 1), self.pivots.data.ptr
        if name == "Cholesky":
            self.factoring = "potrf", (self.handle, _LOWER, n, *a, _FLOAT64)
            self.solving = "potrs", (self.handle, _LOWER, n, 1, *a, *b, _FLOAT64)
        elif name == "eigh":
            self.share, self.w, self.v = share, self.xp.empty(n), self.xp.empty_like(self.a)
            job, results = ctypes.addressof(_WITH_VECTORS), (self.w.data.ptr, *operand(self.v, n))
            self.factoring = "syevd", (self.handle, job, _LOWER, n, *a, *results, _FLOAT64)
        else:
            self.factoring = "getrf", (self.handle, n, n, *a, pivots, _FLOAT64)
            self.solving = "getrs", (self.handle, _NOT_TRANSPOSED, n, 1, *a, pivots, *b, _FLOAT64)
        self._allocate(*self.factoring)

    def factor(self) -> float:
        self.a[...] = self.original
        return self._timed(*self.factoring)

    def solve(self) -> np.ndarray:
        """Return this rank's rows of the solution. The next request must be `prepare`."""
        self._allocate(*self.solving)
        self._timed(*self.solving)
        return self.b.get()

    def rotate(self, x: np.ndarray) -> np.ndarray:
        """Return this rank's terms of V x and V diag(w) x, as two columns."""
        out, both = np.zeros((len(x), 2)), np.column_stack([x, self.w.get() * x])
        out[self.share.indices(0)] = (self.v @ self.xp.asarray(both[self.share.indices(1)])).get()
        return out

    def _allocate(self, routine: str, arguments: tuple[int, ...]) -> None:
        on_device, on_host = getattr(self.mp, f"{routine}_buffer_size")(*arguments)
        # Neither pointer may be null, and version 0.8 mishandles a pinned workspace on the host.
        self.sizes = on_device, on_host
        self.workspace = self.xp.empty(on_device + 1, np.uint8), np.empty(on_host + 1, np.uint8)

    def _timed(self, routine: str, arguments: tuple[int, ...]) -> float:
        (on_device, on_host), (device_bytes, host_bytes) = self.workspace, self.sizes
        work = on_device.data.ptr, device_bytes, on_host.ctypes.data, host_bytes
        self.info.fill(0)  # The solves of version 0.8 leave it as they find it.
        self.device.synchronize()
        self.barrier.wait()
        start = time.perf_counter()
        getattr(self.mp, routine)(*arguments, *work, self.info.data.ptr)
        self.device.synchronize()
        self.barrier.wait()
        seconds = time.perf_counter() - start
        if info := int(self.info.get()[0]):
            raise PeerError(f"{routine} returned info = {info}")
        return seconds


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def _serve(pipe: Connection, *settings: Any) -> None:
    # A rank that waits inside NCCL would otherwise outlive a killed parent, and hold its GPU.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        rank = _Rank(*settings)
        while True:
            request, arguments = pipe.recv()
            pipe.send(getattr(rank, request)(*arguments))
    except Exception:
        with suppress(OSError):
            pipe.send(PeerError(traceback.format_exc()))


@contextmanager
def _ranks(grid: Grid, gpus: int, patience: float) -> Iterator[Callable[..., list]]:
    """Start the ranks, and yield a function that makes one request of all and lists the answers."""
    context, size = multiprocessing.get_context("spawn"), grid[0] * grid[1]
    barrier, pipes, processes = context.Barrier(size), [], []

    def ask(request: str, *arguments: Any) -> list:
        what = f"cuSOLVERMp's step '{request}' on the {grid[0]}×{grid[1]} grid"
        advice = "NCCL_DEBUG=WARN and CUSOLVERMP_LOG_LEVEL=1 say more"
        for pipe in pipes:
            with suppress(OSError):  # A rank that has ended is reported below.
                pipe.send((request, arguments))
        answers, deadline = {}, time.monotonic() + patience
        while silent := [rank for rank in range(size) if rank not in answers]:
            ready = wait([pipes[rank] for rank in silent], max(0, deadline - time.monotonic()))
            if not ready:
                raise PeerError(f"{what} took over {patience:g} s on ranks {silent}; {advice}")
            for rank in map(pipes.index, ready):
                try:
                    answers[rank] = pipes[rank].recv()
                except (EOFError, OSError):
                    processes[rank].join(5)
                    answers[rank] = PeerError(f"It ended with status {processes[rank].exitcode}.")
                if isinstance(answers[rank], PeerError):
                    raise PeerError(f"{what} failed on rank {rank}; {advice}.\n{answers[rank]}")
        return [answers[rank] for rank in range(size)]

    try:
        for rank in range(size):
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(far, rank, grid, gpus, barrier))
            process.start()
            far.close()
            pipes.append(near)
            processes.append(process)
        ask("connect", ask("start")[0])
        yield ask
    finally:
        # The ranks hold nothing to save, and an orderly end of NCCL hangs once one has failed.
        for process in processes:
            process.kill()
        for process, pipe in zip(processes, pipes, strict=True):
            process.join(10)
            pipe.close()


def _error(ask: Callable[..., list], grid: Grid, case: Case, block: int) -> float:
    from benchmarks.matrices import distance, right_hand_side

    a = matrix(case.name, case.n)
    if case.name == "eigh":
        rotated, scaled = sum(ask("rotate", right_hand_side(case.n))).T
        return distance(scaled, a.times(rotated.copy()))
    return float(a.backward_error(join_vector(ask("solve"), case.n, block, grid)))


def _tune(ask: Callable[..., list], grid: Grid, case: Case) -> Tuned:
    name, n = case.name, case.n
    # A block size is cut down where it would leave some rank without a tile.
    blocks = list(dict.fromkeys(min(block, n // max(grid)) for block in case.blocks))
    deadline, best, tried = time.monotonic() + case.budget, None, []
    for block in blocks:
        start = time.monotonic()
        ask("prepare", name, n, block)
        if not case.warmed:
            ask("factor")
        seconds = [max(ask("factor"))]
        least_cost = time.monotonic() - start
        enough = start + case.budget / len(blocks) - seconds[0]
        while len(seconds) < case.repeats and time.monotonic() < enough:
            seconds.append(max(ask("factor")))
        timing = Tuned(seconds, block=block)
        tried.append(block)
        what = f"cuSOLVERMp's {name}, n={n}, {grid[0]}×{grid[1]}, block {block}"
        print(f"{what}: {timing.median:.4f} s", flush=True)
        if best is None or timing.median < best.median:
            best, timing.error = timing, _error(ask, grid, case, block)
            free_gpu_memory()
            # The time of a wrong factorization must not be published. A NaN fails here too.
            if not timing.error < 100 * n * np.finfo(float).eps:
                raise PeerError(f"{what} has a backward error of {timing.error:.0e}")
        if time.monotonic() + least_cost > deadline:
            break
    best.tried = tuple(tried)
    return best


def run(
    grid: Grid, cases: Sequence[Case], *, gpus: int, patience: float = 300
) -> Iterator[tuple[Case, Tuned]]:
    """Yield each case with its best timing, all from one set of processes.

    Rank r uses GPU r modulo `gpus`. A step that lasts over `patience` seconds raises `PeerError`.
    """
    if any(case.n < max(grid) for case in cases):
        raise ValueError(f"a {grid[0]}×{grid[1]} grid needs n of at least {max(grid)}")
    with _ranks(grid, gpus, patience) as ask:
        for case in cases:
            yield case, _tune(ask, grid, case)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def parse_grid(text: str) -> Grid:
    if not (match := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected a grid such as 2x4, not {text!r}")
    return int(match[1]), int(match[2])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cusolvermp")
    parser.add_argument("--n", type=positive, default=2048)
    parser.add_argument("--grid", type=parse_grid, default=(1, 1), metavar="PxQ")
    parser.add_argument("--blocks", type=positive, nargs="+", default=BLOCKS)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--patience", type=positive, default=300, help="seconds for any one step")
    arguments = parser.parse_args()
    if not (gpus := len(visible_gpus())):
        parser.error("no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    cases = [Case(name, arguments.n, arguments.blocks, arguments.repeats) for name in NAMES]
    try:
        for case, best in run(arguments.grid, cases, gpus=gpus, patience=arguments.patience):
            print(f"{case.name}: {best.median:.4f} s, error {best.error:.0e}; {best.note}")
    except (PeerError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
