"""What the layers above may ask of a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from multigpu.backend.sparse_protocol import Sparse

Array: TypeAlias = Any
"""A NumPy or CuPy array."""
DType: TypeAlias = np.dtype[Any]
BackendName: TypeAlias = Literal["cpu", "cuda"]
Trans: TypeAlias = Literal["N", "T", "C"]

_UNBOUNDED = 2**62


def is_column_major(x: Array) -> bool:
    return x.ndim > 1 and abs(x.strides[0]) < abs(x.strides[-1])


class Band(NamedTuple):
    """The entries (i, j) of a matrix with ``low <= i - j <= high``."""

    low: int = -_UNBOUNDED
    high: int = _UNBOUNDED

    def seen_from(self, row: int, column: int) -> Band:
        """The same entries, counted from the corner of a block that starts at (row, column)."""
        return Band(self.low - row + column, self.high - row + column)


WHOLE = Band()
LOWER, STRICTLY_LOWER = Band(low=0), Band(low=1)
UPPER, STRICTLY_UPPER = Band(high=0), Band(high=-1)


class Event:
    """A point in a device's queue. Pickling waits for it, so no data leaves half written."""

    def __init__(self, event: Any = None) -> None:
        self.event = event

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        self.wait()
        return Event, ()


class Span(NamedTuple):
    """When a task ran on one stream, in seconds from the task's start."""

    stream: str
    start: float
    end: float


class Timer(Protocol):
    def spans(self) -> list[Span] | None:
        """One for each stream that the task used, or None while some of it is still queued."""


class Memory(NamedTuple):
    used: int
    free: int


class Banded(NamedTuple):
    """Systems with three or five diagonals along `axis`, in operands of one dtype that broadcast.

    Along `axis` a diagonal has n entries, or one if it is constant, or only those that point
    inside. A periodic system of five diagonals must have even n.
    """

    diagonals: Sequence[Array]
    b: Array
    axis: int
    periodic: bool
    tolerance: float
    """Once the rows are scaled alike, a pivot counts as zero below epsilon times its column. A last
    pivot, which has only zeros under it, gathers the errors of other rows: its limit is 16 epsilon,
    or this times the share of the rows over which the solution is spread."""


class Breakdown(NamedTuple):
    """The first singular system of a batch, by its flat index, and the pivot that vanished."""

    system: int
    pivot: int


class Svd(NamedTuple):
    """Of a stack. `u` and `vh` are None unless they were asked for."""

    u: Array
    s: Array
    vh: Array
    declined: Sequence[int] = ()
    """Large matrices for which the fast routine was not accurate. Their results are unset."""


class Backend(Protocol):
    """One device. Matrices given to the BLAS and LAPACK calls are views of `empty`'s."""

    name: BackendName
    xp: ModuleType
    sparse: Sparse

    # Memory

    def describe(self) -> dict[str, str]:
        """The device's `name`, and an `id` that is equal for workers which share it."""

    def memory(self) -> Memory: ...

    def utilisation(self) -> float | None:
        """The busy share of a GPU, or of one core, lately. None if it cannot be read."""

    def asarray(self, x: Array) -> Array:
        """`x` on this device, without a copy if it is there already."""

    def empty(self, rows: int, columns: int, dtype: DType) -> Array:
        """A column-major matrix, whose columns may be padded."""

    def copy(self, a: Array, *, out: Array, band: Band = WHOLE, sums: Array = None) -> None:
        """Copy `band` of `a` and zero the rest of `out`, adding each column's 1-norm to `sums`."""

    def load(self, a: Array, dtype: DType, band: Band) -> tuple[Array, Callable[[], float]]:
        """A `copy` in the fewest calls, and a function that waits for it and gives its 1-norm."""

    def add(self, a: Array, *, out: Array, scale: Any, band: Band, conjugate: bool) -> None:
        """Add `band` of `a` to `out`, times a real number or a float64 host array of one for each
        column."""

    def rotate_rows(self, a: Array, partners: Array, angles: Array) -> None:
        """Row i becomes cos(angles[i]) times itself plus sin(angles[i]) times row partners[i].

        Both are on the host. Partners are mutual, and their angles opposite.
        """

    def sizes(self, a: Array) -> Array:
        """On the host, (3, columns): each column's sum of moduli, sum of squares, and largest."""

    # Ordering

    def task(self, *, timed: bool = False) -> AbstractContextManager[Timer]:
        """Claim the device. An error leaves nothing queued, and out of memory becomes our error."""

    def lane(
        self, index: int | None, *, after: Iterable[Event], uses: object
    ) -> AbstractContextManager[Event]:
        """Queue the enclosed calls beside other work, and yield the mark of their end.

        Lane None overtakes the numbered ones. `uses` is kept alive until the mark is reached.
        """

    def is_broken(self) -> bool:
        """Whether a fault has left the device unusable for the rest of this process."""

    def tidy(self) -> None:
        """Let go of what finished lanes were keeping alive. Safe on any thread."""

    def close(self) -> None: ...

    # BLAS and LAPACK, in place

    def gemm(
        self, a: Array, b: Array, *, out: Array, trans_a: Trans = "N", trans_b: Trans = "N"
    ) -> None:
        """out -= op(a) op(b)"""

    def multiply(
        self,
        a: Array,
        b: Array,
        *,
        out: Array,
        trans_a: Trans = "N",
        trans_b: Trans = "N",
        add: bool = False,
    ) -> None:
        """out = op(a) op(b), or += with `add`."""

    def roughly(self) -> AbstractContextManager[None]:
        """Within this, and on this lane, products in single precision may use TF32."""

    def herk(self, a: Array, *, out: Array) -> None:
        """out -= a a^H, in the lower triangle."""

    def trsm(
        self,
        a: Array,
        b: Array,
        *,
        lower: bool,
        trans: Trans = "N",
        unit: bool = False,
        right: bool = False,
    ) -> None:
        """b = op(a)^-1 b, or b op(a)^-1 from the right."""

    def potrf(self, a: Array) -> int | None:
        """Lower Cholesky factor. Returns the first pivot that is not positive, if any."""

    def getrf(self, a: Array) -> tuple[Array, int | None]:
        """LU of a tall or square matrix. Returns its row swaps, and the first zero pivot if any."""

    def geqrf(self, a: Array) -> Array:
        """Householder QR of a tall or square matrix. Returns the reflections' factors tau."""

    def swap_rows(self, a: Array, swaps: Array, *, undo: bool = False) -> None: ...

    def pivots(self, swaps: Array) -> Array:
        """On the host: for each row i in turn, the row that was swapped with it."""

    def swaps(self, pivots: Array) -> Array:
        """The inverse of `pivots`."""

    # The same for stacks (count, m, n) of column-major matrices, which are dense and not empty

    def potrf_stack(self, a: Array) -> Array:
        """Returns, on the host, each matrix's first pivot that is not positive, or -1."""

    def getrf_stack(self, a: Array) -> Array:
        """Of any shape. Returns where each row of each matrix came from."""

    def trsm_stack(
        self, a: Array, b: Array, *, lower: bool, trans: Trans = "N", unit: bool = False
    ) -> None: ...

    def geqrf_stack(self, a: Array) -> Array:
        """Of any shape."""

    def eigh_stack(self, a: Array, *, vectors: bool) -> Array:
        """Ascending eigenvalues, from the lower triangles. The `vectors` replace `a`."""

    def svd_stack(self, a: Array, *, vectors: bool) -> Svd:
        """Reduced, of tall or square matrices, which stay as they are."""

    def tridiagonalize_stack(self, a: Array) -> tuple[Array, Array]:
        """(d, e), from the lower triangles. Q replaces `a`."""

    def bidiagonalize_stack(self, a: Array) -> tuple[Array, Array, Array]:
        """(d, e, vh) of tall or square matrices. U replaces `a`."""

    def modular(self) -> ModuleType:
        """Arithmetic modulo primes: `modular.py` of this backend."""

    # Batched

    def expm(self, a: Array) -> Array:
        """Exponentials of a C-contiguous stack (count, n, n) that is not empty."""

    def solve_banded(self, problem: Banded, *, out: Array) -> Breakdown | None:
        """Solve a batch that is not empty. Singular and non-finite systems give NaN."""
