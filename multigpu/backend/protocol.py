"""What the layers above may ask of a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from multigpu.backend.fused_protocol import FusedStacks
from multigpu.backend.int8 import Int8
from multigpu.backend.sparse_protocol import Sparse

Array: TypeAlias = Any
"""A NumPy or CuPy array."""
DType: TypeAlias = np.dtype[Any]
BackendName: TypeAlias = Literal["cpu", "cuda"]
Trans: TypeAlias = Literal["N", "T", "C"]
StreamName: TypeAlias = Literal[
    "main", "panel", "update 1", "update 2", "communication", "upload", "download"
]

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
    """A point in a stream's queue. Without a handle it has been reached already."""

    def __init__(self, handle: Any = None) -> None:
        self.handle = handle

    def wait(self) -> None:
        if self.handle is not None:
            self.handle.synchronize()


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


class Pinned(NamedTuple):
    """The bytes of host memory that a process has pinned. Idle ones wait to be used again."""

    used: int
    idle: int


class Host(Protocol):
    """Host memory that a device reads and writes at the speed of the bus."""

    def empty(self, shape: tuple[int, ...], dtype: DType, order: Literal["C", "F"]) -> Array:
        """An array from a pool, which takes it back when no view of it is left."""

    def pin(self, x: Array) -> Callable[[], None]:
        """Make other memory as fast, until the function that is returned is called."""

    def copy(self, x: Array, *, out: Array) -> Event:
        """Queue a copy between the host and the device on the current stream, and return its end.

        The host array is kept alive until then. Memory that is not pinned is copied before the
        call returns.
        """

    def pinned(self) -> Pinned: ...

    def trim(self, idle_seconds: float) -> None:
        """Give the system what has been idle in the pool for so long."""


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


class GeneralBands(NamedTuple):
    """Systems with `lower` and `upper` diagonals beside the main one, both fewer than n.

    The operands have one dtype, and their leading axes broadcast against `batch`.
    """

    batch: tuple[int, ...]
    parts: Sequence[Array]
    """Either ab (..., lower + upper + 1, n) in LAPACK's storage, or the three diagonals of blocks
    (..., count, order, order), the outer ones without the block that points outside."""
    b: Array
    """(..., n, k)"""
    lower: int
    upper: int
    order: int
    """That of the blocks, or 0."""
    tolerance: float
    """As in `Banded`."""


class Breakdown(NamedTuple):
    """The first singular system of a batch, by its flat index, and the pivot that vanished."""

    system: int
    pivot: int


GROWTH_BITS = 10
"""A solution has grown if its rounding error, times 2 to this power, exceeds its right-hand side
once the rows are scaled alike. Its residual then says little."""


class Findings(NamedTuple):
    """What a solver noticed in a batch of band systems."""

    breakdown: Breakdown | None = None
    grown: Array = ()
    """On the host, ascending flat indices that include every solution which has grown."""


class Svd(NamedTuple):
    """Of a stack. `u` and `vh` are None unless they were asked for."""

    u: Array
    s: Array
    vh: Array
    declined: Sequence[int] = ()
    """Large matrices for which the fast routine was not accurate. Their results are unset."""


class Reflectors(Protocol):
    """The steps for each column of a blocked reduction to tridiagonal or bidiagonal form.

    A reflector is one contiguous vector: tau, beta, and then v, which starts with zeros and a 1.
    """

    def make(self, x: Array, reflector: Array) -> None:
        """As LAPACK's larfg: (I - tau v v^H)^H takes `x` to beta times the first unit vector.

        `x` stays as it is. It lies beside the end of v, whose earlier entries are left alone.
        """

    def hermitian_product(
        self, a: Array, rows: Array, columns: Array, order: int
    ) -> Callable[[Array, Array], None]:
        """Return a function of (v, out), whose results add up over the ranks to A v.

        `a` has this rank's entries of the Hermitian A, both triangles, in those rows and columns.
        """

    def complete(self, reflector: Array, y: Array, left: Array, right: Array) -> None:
        """From y = A v, fill two columns each of `left` and `right`, such that the reflection of
        both sides of the Hermitian A is A - left right^H."""


class Backend(Protocol):
    """One device. Matrices given to the BLAS and LAPACK calls are views of `empty`'s."""

    name: BackendName
    xp: ModuleType
    sparse: Sparse
    host: Host
    reflectors: Reflectors
    int8: Int8
    fused: FusedStacks | None

    # Memory

    def describe(self) -> dict[str, str]:
        """The device's `name`, and an `id` that is equal for workers which share it."""

    def memory(self) -> Memory: ...

    def utilisation(self) -> float | None:
        """The busy share of a GPU, or of one core, lately. None if it cannot be read."""

    def asarray(self, x: Array) -> Array:
        """`x` on this device, without a copy if it is there already."""

    def constant(self, x: Array) -> Array:
        """As `asarray`, for a host array of one entry that may come again. Never write to it."""

    def recycling(self) -> AbstractContextManager[None]:
        """Within this, the thread's freed arrays are kept for its next ones, which is quicker."""

    def empty(self, rows: int, columns: int, dtype: DType) -> Array:
        """A column-major matrix, whose columns may be padded."""

    def packed(self, rows: int, columns: int, dtype: DType) -> Array:
        """A contiguous column-major matrix, as collectives and callers need."""

    def zero(self, a: Array) -> None: ...

    def copy(self, a: Array, *, out: Array, band: Band = WHOLE, sums: Array = None) -> None:
        """Copy `band` of `a` and zero the rest of `out`, adding each column's 1-norm to `sums`."""

    def add(self, a: Array, *, out: Array, scale: Any, band: Band, conjugate: bool) -> None:
        """Add `band` of `a` to `out`, times a real number or a float64 host array of one for each
        column."""

    def take_rows(self, a: Array, rows: Array, *, out: Array) -> None:
        """Copy the rows of `a` that a device array lists into the C-contiguous `out`."""

    def put_rows(self, a: Array, rows: Array, *, out: Array) -> None:
        """Copy the C-contiguous `a` into the rows of `out` that a device array lists."""

    def rotate_rows(self, a: Array, partners: Array, angles: Array) -> None:
        """Row i becomes cos(angles[i]) times itself plus sin(angles[i]) times row partners[i].

        Both are on the host. Partners are mutual, and their angles opposite.
        """

    def sizes(self, a: Array) -> Array:
        """On the host, (3, columns): each column's sum of moduli, sum of squares, and largest.

        For the largest, NaN counts as infinity, since a GPU's maxima would drop it.
        """

    # Ordering

    def task(self) -> AbstractContextManager[None]:
        """Claim the device. An error leaves nothing queued, and out of memory becomes our error."""

    def stream(
        self, name: StreamName, *, after: Iterable[Event] = (), keep: list[object] | None = None
    ) -> AbstractContextManager[Event]:
        """Queue the enclosed calls on a named stream, and yield the event of their end.

        They follow the current stream's work and the events `after`. The panel's stream and that
        of communication overtake the others. Whatever the calls allocate is added to `keep`, so
        that other streams may use it until the caller drops that list.
        """

    def record(self) -> Event:
        """The present end of the current stream."""

    def wait_for(self, event: Event) -> None:
        """Make the current stream wait for an event."""

    def synchronize(self) -> None:
        """Wait for all the named streams."""

    def timer(self) -> AbstractContextManager[Timer]:
        """Time the enclosed work on the current stream."""

    def is_broken(self) -> bool:
        """Whether a fault has left the device unusable for the rest of this process."""

    def close(self) -> None: ...

    # BLAS and LAPACK, in place

    def gemm(
        self,
        alpha: int,
        a: Array,
        b: Array,
        beta: int,
        out: Array,
        *,
        trans_a: Trans = "N",
        trans_b: Trans = "N",
    ) -> None:
        """out = alpha op(a) op(b) + beta out"""

    def roughly(self) -> AbstractContextManager[None]:
        """Within this, products in single precision may use TF32."""

    def herk(self, alpha: int, a: Array, beta: int, out: Array) -> None:
        """out = alpha a a^H + beta out, in the lower triangle."""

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

    def potrf(self, a: Array) -> Callable[[], int | None]:
        """Queue the lower Cholesky factor, and return a function that says how it went.

        That waits for the current stream, and gives the first pivot that is not positive, if any.
        """

    def getrf(self, a: Array) -> Array:
        """LU of a tall or square matrix. Returns, on the host, the row swapped with each one."""

    def geqrf(self, a: Array) -> Array:
        """Householder QR of a tall or square matrix. Returns the reflections' factors tau."""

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

    def largest_eigh(self) -> int:
        """The largest order that the device's eigensolver is known to take."""

    def eigh_stack(self, a: Array, *, vectors: bool) -> Array:
        """Ascending eigenvalues, from the lower triangles. The `vectors` replace `a`."""

    def eig_stack(self, a: Array, *, vectors: bool) -> tuple[Array, Array]:
        """Complex eigenvalues, and `vectors` of length 1 or else None. `a` is overwritten."""

    def cusolvermp(self) -> ModuleType | None:
        """`cusolvermp.py` of this backend, if it has one and the library is installed."""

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

    def matmul_stack(self, a: Array, b: Array) -> Array:
        """The products of stacks of one dtype that broadcast. NaN and infinity just spread."""

    def solve_banded(self, problem: Banded, *, out: Array) -> Findings:
        """Solve a batch that is not empty. Singular and non-finite systems give NaN."""

    def solve_general_bands(self, problem: GeneralBands) -> tuple[Array, Findings]:
        """As `solve_banded`, but it returns the solutions too."""

    def matmul_tridiagonal(self, problem: Banded, *, out: Array) -> None:
        """Multiply `b` by the matrices, in a batch that is not empty."""
