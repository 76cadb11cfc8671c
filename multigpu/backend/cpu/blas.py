"""Level-3 BLAS in place on views of column-major matrices."""

from __future__ import annotations

from multigpu.backend.cpu.fortran import call
from multigpu.backend.protocol import Array, Trans


def _gemm(alpha: int, a: Array, b: Array, beta: int, out: Array, ops: tuple[Trans, Trans]) -> None:
    if out.size:
        scalar, depth = out.dtype.type, a.shape[ops[0] == "N"]
        call("gemm", out, *ops, *out.shape, depth, scalar(alpha), a, b, scalar(beta), out)


def gemm(a: Array, b: Array, *, out: Array, trans_a: Trans = "N", trans_b: Trans = "N") -> None:
    if a.size:
        _gemm(-1, a, b, 1, out, (trans_a, trans_b))


def multiply(
    a: Array, b: Array, *, out: Array, trans_a: Trans = "N", trans_b: Trans = "N", add: bool = False
) -> None:
    if a.size:
        _gemm(1, a, b, add, out, (trans_a, trans_b))
    elif not add:
        out[...] = 0


def herk(a: Array, *, out: Array) -> None:
    one = out.real.dtype.type(1)
    call("herk" if out.dtype.kind == "c" else "syrk", out, "L", "N", *a.shape, -one, a, one, out)


def trsm(
    a: Array, b: Array, *, lower: bool, trans: Trans = "N", unit: bool = False, right: bool = False
) -> None:
    if b.size:
        options = "R" if right else "L", "L" if lower else "U", trans, "U" if unit else "N"
        call("trsm", b, *options, *b.shape, b.dtype.type(1), a, b)
