"""Compiling kernels for the device at hand, once each."""

from __future__ import annotations

from functools import cache
from typing import Any

import cupy

from multigpu.backend.cuda.programs import OPTIONS, Program


@cache
def _module(program: Program) -> Any:
    return cupy.RawModule(code=program.source(), options=OPTIONS)


@cache
def kernel(program: Program, name: str) -> Any:
    """A kernel to call as ``kernel(grid, block, arguments)``. Python integers arrive as `Index`."""
    return _module(program).get_function(name)
