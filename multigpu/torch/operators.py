"""Making a function of arrays into an operator that PyTorch can compile, map and differentiate."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from multigpu.torch.exchange import on_arrays

Gradients = tuple[Tensor | None, ...]

_NO_FORWARD_MODE = (
    "multigpu.torch has no forward-mode derivatives; use reverse mode, as in torch.func.jacrev"
)


def operator(name: str, schema: str, rules: Any) -> Callable[..., Any]:
    """Register the operator that a class of four static methods defines, and return it.

    `compute` gives the results from NumPy's or CuPy's arrays, and `empty` gives tensors like them.
    `setup_context` and `backward` are as in `torch.autograd.Function`. Each `backward` is written
    in operators, so it has a derivative too. Autograd sums it over the axes that were broadcast.

    The tensors given to an operator have one dtype, one device and equally many leading axes,
    which broadcast.
    """
    op = torch.library.custom_op(
        f"multigpu::{name}",
        lambda *arguments: on_arrays(rules.compute, *arguments),
        mutates_args=(),
        device_types=("cpu", "cuda"),
        schema=schema,
        tags=(torch.Tag.cudagraph_unsafe,),  # The host reads each kernel's verdict.
    )
    op.register_fake(rules.empty)
    op.register_autograd(rules.backward, setup_context=rules.setup_context)
    op.register_vmap(partial(_mapped, op))

    # Alone, a custom operator fails under torch.func.grad, and drops tangents without a word.
    methods = {
        "forward": lambda *arguments: op(*arguments),
        "setup_context": rules.setup_context,
        "backward": rules.backward,
        "jvp": _refuse_tangents,
    }
    # PyTorch asks for this at every call.
    vars(methods["forward"])["__signature__"] = inspect.signature(methods["forward"])
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name, (torch.autograd.Function,), members)
    function.generate_vmap_rule = True

    # Dynamo cannot look into a function that defines `jvp`, so it leaves that to the next stage.
    @torch.compiler.allow_in_graph
    def call(*arguments: Any) -> Any:
        return function.apply(*arguments)

    return call


def _refuse_tangents(*ignored: object) -> None:
    raise NotImplementedError(_NO_FORWARD_MODE)


def _mapped(
    op: Callable[..., Any], info: object, axes: tuple[int | None, ...], *arguments: Any
) -> tuple[Any, int]:
    """The axis that `vmap` maps over becomes one more leading axis."""

    def with_axis(x: Any, axis: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x[None] if axis is None else x.movedim(axis, 0)

    return op(*map(with_axis, arguments, axes)), 0
