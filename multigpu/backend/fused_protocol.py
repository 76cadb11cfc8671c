"""Kernels that do the whole of a function of stacks, for the matrices that are not unusual."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

Array: TypeAlias = Any
Batch: TypeAlias = tuple[int, ...]


class Triangle(NamedTuple):
    """Which triangle of each matrix is solved with, and how."""

    lower: bool
    trans: Literal["N", "T", "C"] = "N"
    unit: bool = False


class Fused(NamedTuple):
    results: list[Array]
    doubtful: Array | None
    """The flat indices of the matrices whose results are not to be used, if there are any."""


class FusedStacks(Protocol):
    """Each method has the arguments and results of a function of chunks: see batched/fusing.py.

    The operands have one dtype and any strides, broadcast against `batch`, and are not empty. A
    method gives None for a size at which it has no kernel. It raises nothing, and doubts any
    matrix that is not finite, of extreme scale, singular or nearly so, or slow to converge.
    """

    def cholesky(self, batch: Batch, upper: bool, a: Array) -> Fused | None: ...

    def lu(self, batch: Batch, a: Array) -> Fused | None: ...

    def determinant(self, batch: Batch, logarithm: bool, a: Array) -> Fused | None: ...

    def inv(self, batch: Batch, a: Array) -> Fused | None: ...

    def solve(self, batch: Batch, kind: str, a: Array, b: Array) -> Fused | None: ...

    def solve_triangular(self, batch: Batch, how: Triangle, a: Array, b: Array) -> Fused | None: ...

    def matmul(self, batch: Batch, a: Array, b: Array) -> Fused | None: ...

    def takes_sequences(self, a: Array) -> bool:
        """Whether these matrices are small enough for `chain` and `advance`."""

    def chain(self, a: Array) -> Array:
        """Queue the ordered products of short sequences (..., t, n, n), and check nothing."""

    def advance(self, a: Array, start: Array, out: Array) -> None:
        """Likewise queue all running products with `start`, which has at most n columns.

        The leading axes of `out` must merge into at most two.
        """

    def expm_frechet(self, batch: Batch, both: bool, a: Array, e: Array) -> Fused | None: ...

    def eigh(self, batch: Batch, vectors: bool, a: Array) -> Fused | None: ...

    def svd(self, batch: Batch, vectors: bool, a: Array) -> Fused | None: ...

    def lstsq(self, batch: Batch, cutoff: float, a: Array, b: Array) -> Fused | None: ...

    def pinv(self, batch: Batch, cutoff: float, a: Array) -> Fused | None: ...

    def norm(self, batch: Batch, kind: str, a: Array) -> Fused | None: ...
