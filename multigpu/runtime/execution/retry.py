"""Making the steps of a public function one operation, which starts again if a worker is lost."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from multigpu.backend.protocol import Array
from multigpu.runtime.cluster.cluster import current_workers
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.monitoring.telemetry import flops_in

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def one_operation(
    cubes: float = 0,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`cubes` is the multiple of n^3 flops to expect, if no one step announces them all."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def named(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
            lazy: list[Array] = [x for x in (*args, *options.values()) if is_dask(x)]
            if not (lazy and (team := current_workers())):
                return function(*args, **options)
            flops = cubes * lazy[0].size * min(lazy[0].shape[-2:], default=0)
            with team.operation(
                function.__name__, flops_in(lazy[0].dtype, flops) if flops > 0 else 0
            ) as whole:
                return team.again_after_losses(lambda: function(*args, **options), whole)

        return named

    return decorate
