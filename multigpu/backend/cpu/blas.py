"""Level-3 BLAS in place on views of column-major matrices."""

from __future__ import annotations

from multigpu.backend.cpu.fortran import call
from multigpu.backend.protocol import Array, Trans


def gemm(
    alpha: int,
    a: Array,
    b: Array,
    beta: int,
    out: Array,
    *,
    trans_a: Trans = "N",
    trans_b: Trans = "N",
) -> None:
    if out.size and a.size:
        scalar, sizes = out.dtype.type, (*out.shape, a.shape[trans_a == "N"])
        call("gemm", out, trans_a, trans_b, *sizes, scalar(alpha), a, b, scalar(beta), out)
    elif not beta:
        out[...] = 0


def herk(alpha: int, a: Array, beta: int, out: Array) -> None:
    name, real = "herk" if out.dtype.kind == "c" else "syrk", out.real.dtype.type
    call(name, out, "L", "N", *a.shape, real(alpha), a, real(beta), out)


def trsm(
    a: Array, b: Array, *, lower: bool, trans: Trans = "N", unit: bool = False, right: bool = False
) -> None:
    if b.size:
        options = "R" if right else "L", "L" if lower else "U", trans, "U" if unit else "N"
        call("trsm", b, *options, *b.shape, b.dtype.type(1), a, b)
