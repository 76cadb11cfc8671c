"""Trying a device's fused kernel before a function of a `Chunk`, which is the careful path."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from multigpu.backend.protocol import Array
from multigpu.backend.reducing import unravel
from multigpu.backend.select import to_host
from multigpu.batched.chunk import Chunk

OfChunk = Callable[..., tuple[list[Array], Any]]


def fused_first(kernel: str) -> Callable[[OfChunk], OfChunk]:
    """Leave to a function only the matrices that this method of `FusedStacks` doubts.

    One matrix outside a stack is not worth compiling a kernel for its size.
    """

    def decorate(careful: OfChunk) -> OfChunk:
        return wraps(careful)(lambda *arguments: _run(kernel, careful, *arguments))

    return decorate


def _run(kernel: str, careful: OfChunk, chunk: Chunk, *arguments: Any) -> tuple[list[Array], Any]:
    xp, kernels = chunk.backend.xp, chunk.backend.fused
    operands = [x for x in arguments if isinstance(x, xp.ndarray)]
    options = arguments[: len(arguments) - len(operands)]
    if not (kernels and chunk.batch and all(x.size for x in operands)):
        return careful(chunk, *arguments)
    if (fused := getattr(kernels, kernel)(chunk.batch, *arguments)) is None:
        return careful(chunk, *arguments)
    if fused.doubtful is None:
        return fused.results, None

    these = unravel(fused.doubtful, chunk.batch)
    operands = [xp.broadcast_to(x, (*chunk.batch, *x.shape[-2:]))[these] for x in operands]
    redone, report = careful(chunk.only(to_host(fused.doubtful)), *options, *operands)
    for out, x in zip(fused.results, redone, strict=True):
        out[these] = x
    return fused.results, report
