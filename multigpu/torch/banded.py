"""Tridiagonal systems along one axis of a tensor."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from multigpu.backend.protocol import Array
from multigpu.batched import banded
from multigpu.batched.spreading import with_axes
from multigpu.runtime.data.operands import check_choice
from multigpu.torch.operands import promoted
from multigpu.torch.operators import Gradients, operator


def solve_tridiagonal(
    dl: Tensor | complex,
    d: Tensor | complex,
    du: Tensor | complex,
    b: Tensor,
    *,
    axis: int = -1,
    periodic: bool = False,
    on_singular: Literal["raise", "nan"] = "raise",
) -> Tensor:
    """Solve ``dl[i] x[i-1] + d[i] x[i] + du[i] x[i+1] = b[i]`` along `axis`, for a whole batch.

    The arguments are those of `multigpu.solve_tridiagonal`. The diagonals broadcast against `b`;
    a number is a constant diagonal, and a 1-D tensor runs along `axis`. Unless `periodic`,
    ``dl[0]`` and ``du[n-1]`` are ignored and get a gradient of zero, or may be left out.

    Raises
    ------
    SingularMatrixError
        Unless `on_singular` is "nan", which gives that system NaN, in its gradients too.

    Examples
    --------
    >>> import torch
    >>> import multigpu.torch as mt
    >>> mt.solve_tridiagonal(1, 4, 1, torch.tensor([6.0, 12, 14]))
    tensor([1., 2., 3.])
    """
    check_choice("on_singular", on_singular, ("raise", "nan"))
    *diagonals, b = _as_tensors({"dl": dl, "d": d, "du": du, "b": b})
    if not -b.ndim <= axis < b.ndim:
        raise ValueError(f"b has shape {tuple(b.shape)}, and so no axis {axis}")
    # Counted from the end, the axis stays the same under broadcasting and vmap.
    axis, ndim = axis % b.ndim - b.ndim, max(x.ndim for x in (*diagonals, b))
    along = (slice(None), *[None] * (-1 - axis))
    dl, d, du = (with_axes(x[along] if x.ndim == 1 else x, ndim) for x in diagonals)
    if not periodic:
        short = b.shape[axis] - 1
        dl = _padded(dl, axis, 1, 0) if dl.shape[axis] == short else dl
        du = _padded(du, axis, 0, 1) if du.shape[axis] == short else du
    return _solve(dl, d, du, with_axes(b, ndim), axis, bool(periodic), on_singular)


def _as_tensors(given: dict[str, Any]) -> list[Tensor]:
    """A diagonal that is a number may make the dtype complex, but never widens it."""
    numbers = [name for name in ("dl", "d", "du") if isinstance(given[name], (int, float, complex))]
    like = promoted(**{name: x for name, x in given.items() if name not in numbers})[-1]
    for name in numbers:
        dtype = like.dtype
        if isinstance(given[name], complex):
            dtype = torch.promote_types(dtype, torch.complex64)
        given[name] = torch.full((), given[name], dtype=dtype, device=like.device)
    return promoted(**given)


def _padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Add zeros along `axis`, or for a negative count, drop entries."""
    return torch.nn.functional.pad(x, [0, 0] * (-1 - axis) + [before, after])


class _SolveTridiagonal:
    @staticmethod
    def compute(
        dl: Array, d: Array, du: Array, b: Array, axis: int, periodic: bool, on_singular: Any
    ) -> Array:
        return banded.solve_tridiagonal(
            dl, d, du, b, axis=axis, periodic=periodic, on_singular=on_singular
        )

    @staticmethod
    def empty(dl: Tensor, d: Tensor, du: Tensor, b: Tensor, *options: object) -> Tensor:
        return b.new_empty(torch.broadcast_shapes(dl.shape, d.shape, du.shape, b.shape))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3], output)
        ctx.options = inputs[4:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        # dx = T^-1 (db - dT x), and row i of T^T holds du[i-1], d[i] and dl[i+1].
        (dl, d, du, x), (axis, periodic, _) = ctx.saved_tensors, ctx.options
        transposed = du.roll(1, axis), d, dl.roll(-1, axis)
        of_b = _solve(*transposed, grad.conj(), *ctx.options).conj()

        def of_diagonal(shift: int) -> Tensor:
            """Return the gradient of the entries that multiply x[i - shift]."""
            if not shift:
                return -of_b * x.conj()
            if periodic or not x.numel():
                return -of_b * x.roll(shift, axis).conj()
            return -of_b * _padded(x, axis, shift, -shift).conj()

        pairs = zip((1, 0, -1), ctx.needs_input_grad, strict=False)
        return *(of_diagonal(k) if needed else None for k, needed in pairs), of_b, None, None, None


_solve = operator(
    "solve_tridiagonal",
    "(Tensor dl, Tensor d, Tensor du, Tensor b, int axis, bool periodic, str on_singular)"
    " -> Tensor",
    _SolveTridiagonal,
)
