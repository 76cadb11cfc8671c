"""Batched matrix exponentials, in slices that stay in cache."""

from __future__ import annotations

import numpy as np

from multigpu.backend import taylor
from multigpu.backend.protocol import Array


def expm(a: Array) -> Array:
    return taylor.expm(np, np.matmul, a, slice_bytes=2**18)
