"""Cholesky factors and eigenpairs of Hermitian matrices.

As in `torch.linalg`, one triangle is read, but the gradient is that of the whole Hermitian matrix.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from multigpu.backend.protocol import Array
from multigpu.backend.reducing import any_true
from multigpu.dense.factorizations.cholesky import cholesky as cholesky_of_arrays
from multigpu.dense.spectral.eigh import eigh as eigh_of_arrays
from multigpu.runtime.data.operands import check_choice
from multigpu.torch.operands import square
from multigpu.torch.operators import Gradients, operator
from multigpu.torch.products import matmul
from multigpu.torch.solvers import solve_adjoint


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    """The factor L with ``a == L @ L.mH``, from the lower triangle of `a`, which is (..., n, n).

    With `upper`, the upper triangle is read, and the result is ``L.mH``. The gradient is Hermitian.

    Raises
    ------
    NotPositiveDefiniteError
        With the matrix and its pivot.

    Examples
    --------
    >>> import torch
    >>> import multigpu.torch as mt
    >>> mt.cholesky(torch.tensor([[4.0, 2], [2, 10]]))
    tensor([[2., 0.],
            [1., 3.]])
    """
    a = square(a)
    return _cholesky(a.mT).mT if upper else _cholesky(a)


def eigh(a: Tensor, UPLO: Literal["L", "U"] = "L") -> EighResult:
    """(eigenvalues, eigenvectors) of each Hermitian matrix of `a`, which has shape (..., n, n).

    The eigenvalues ascend, and the eigenvectors are columns. `UPLO` says whether the lower or the
    upper triangle is read. The gradient is Hermitian. Through the eigenvectors it is finite only
    if the eigenvalues are distinct, and the loss must not depend on their signs or phases.

    Examples
    --------
    >>> import torch
    >>> import multigpu.torch as mt
    >>> mt.eigh(torch.tensor([[2.0, 1], [1, 2]])).eigenvalues
    tensor([1., 3.])
    """
    check_choice("UPLO", UPLO, ("L", "U"))
    a = square(a)
    return EighResult(*_eigh(a if UPLO == "L" else a.mH))


def _hermitian_part(a: Tensor) -> Tensor:
    return (a + a.mH) / 2


class _Cholesky:
    compute = staticmethod(cholesky_of_arrays)

    @staticmethod
    def empty(a: Tensor) -> Tensor:
        return a.new_empty(a.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        # L^-1 dL is the lower triangle of L^-1 dA L^-H, with half its diagonal.
        (l,) = ctx.saved_tensors
        inner = matmul(l.mH, grad)
        inner = _hermitian_part(inner.tril() + inner.tril(-1)) / 2
        return (solve_adjoint(l, solve_adjoint(l, inner, "lower").mH, "lower"),)


class _Eigh:
    compute = staticmethod(eigh_of_arrays)

    @staticmethod
    def empty(a: Tensor) -> tuple[Tensor, Tensor]:
        return a.new_empty(a.shape[:-1], dtype=a.dtype.to_real()), a.new_empty(a.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        # Unused eigenvectors must not bring a gradient of zero, to be divided by a gap of zero.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, of_w: Tensor | None, of_v: Tensor | None) -> Gradients:
        # With M = V^H dA V, dw[j] = M[j, j], and (V^H dV)[i, j] = M[i, j] / (w[j] - w[i]).
        w, v = ctx.saved_tensors
        if of_v is None:
            return (None if of_w is None else matmul(v * of_w[..., None, :], v.mH),)
        turns, gaps = matmul(v.mH, of_v), w[..., None, :] - w[..., None]
        on_diagonal = torch.eye(w.shape[-1], dtype=torch.bool, device=w.device)
        inner = _hermitian_part(turns * torch.where(on_diagonal, torch.inf, gaps).reciprocal())
        if v.is_complex():
            inner = inner + _check_phases(turns)
        if of_w is not None:
            inner = inner + torch.diag_embed(of_w)
        return (matmul(matmul(v, inner), v.mH),)


class _CheckPhases:
    """Give zeros, so that the compiler keeps the check, unless V^H G shows an ill-defined loss."""

    @staticmethod
    def compute(turns: Array) -> Array:
        sizes = abs(turns).sum(axis=(-2, -1), keepdims=True)
        if any_true(abs(turns.diagonal(0, -2, -1).imag) > 1e-2 * (1 + sizes[..., 0])):
            raise ValueError(
                "the loss depends on the phases of complex eigenvectors, which are arbitrary, so "
                "it has no gradient; use them through their moduli or their projectors"
            )
        return 0 * sizes

    @staticmethod
    def empty(turns: Tensor) -> Tensor:
        return turns.new_empty((*turns.shape[:-2], 1, 1), dtype=turns.dtype.to_real())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return (None,)


_cholesky = operator("cholesky", "(Tensor a) -> Tensor", _Cholesky)
_eigh = operator("eigh", "(Tensor a) -> (Tensor, Tensor)", _Eigh)
_check_phases = operator("check_phases", "(Tensor turns) -> Tensor", _CheckPhases)
