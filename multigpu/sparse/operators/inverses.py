"""A solver's preconditioner: one of ours, or any matrix or function, applied as the inverse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from multigpu.backend.protocol import Array, DType
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.sparse.operators.operands import Layout, linear
from multigpu.sparse.operators.rank import Part, Precondition, Rank
from multigpu.sparse.preconditioners.preconditioner import Preconditioner

_NAME = "the preconditioner"


class Preconditioning(NamedTuple):
    """As `Linear`. `place` gives each rank's `Inverse`."""

    dtype: DType
    anchors: Sequence[Any]
    is_local: bool
    place: Callable[[Plan, Executor, Layout], list[Handle]]
    name: str = _NAME


@dataclass
class _Multiplying:
    part: Part

    def prepare(self, rank: Rank) -> Precondition:
        inverse = self.part.open(rank, _NAME)

        def precondition(r: Array, out: Array) -> None:
            out[...] = inverse.multiply(r if r.ndim == 2 else r[:, None]).reshape(out.shape)
            if inverse.scale != 1:
                out /= inverse.scale

        return precondition

    def may_be_definite(self) -> bool:
        return True


def preconditioning(given: Any, shape: tuple[int, int]) -> list[Preconditioning]:
    """Check a solver's optional preconditioner, and list it if there is one."""
    if given is None:
        return []
    if isinstance(given, str):
        raise TypeError(f"make {_NAME} with a function such as mg.sparse.amg or mg.sparse.ilu0")
    inverse = given if isinstance(given, Preconditioner) else linear(given, _NAME)
    if inverse.shape != shape:
        raise ValueError(f"the preconditioner's shape is {inverse.shape}, and A's {shape}")
    if isinstance(inverse, Preconditioner):
        return [Preconditioning(inverse.dtype, [inverse._matrix], False, inverse._parts)]

    def place(plan: Plan, executor: Executor, layout: Layout) -> list[Handle]:
        return [plan.inline(_Multiplying, x) for x in inverse.place(plan, executor, layout)[1]]

    return [Preconditioning(inverse.dtype, inverse.anchors, inverse.is_local, place)]


def placed_inverses(
    plan: Plan, executor: Executor, given: Sequence[Preconditioning], layout: Layout
) -> list[Handle]:
    return given[0].place(plan, executor, layout) if given else [None] * len(layout.homes)
