"""The errors of four libraries' exponentials on hard matrices, against mpmath."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import numpy as np
import scipy.linalg

import multigpu as mg
from tests.batched.expm_suite import FAMILIES, cases

PRECISIONS = {"double": ("float64", "complex128"), "single": ("float32", "complex64")}


def in_process() -> Iterator[dict]:
    """For each family, the worst error as a multiple of the condition number times epsilon."""
    keys = list(product(FAMILIES, (dtype for pair in PRECISIONS.values() for dtype in pair)))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        suites = dict(zip(keys, pool.map(cases, *zip(*keys, strict=True)), strict=True))

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import cupy
    import jax
    import torch

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    libraries = {
        "multigpu, GPU": lambda a: mg.expm(cupy.asarray(a)),
        "multigpu, CPU": mg.expm,
        "SciPy": scipy.linalg.expm,
        "PyTorch": lambda a: torch.linalg.matrix_exp(torch.as_tensor(a).cuda()),
        "JAX": lambda a: np.asarray(jax.scipy.linalg.expm(a)),
    }
    for (precision, dtypes), family in product(PRECISIONS.items(), FAMILIES):
        suite = [case for dtype in dtypes for case in suites[family, dtype]]
        cells = {"precision": precision, "family": family, "matrices": str(len(suite))}
        for name, expm in libraries.items():
            with warnings.catch_warnings(action="ignore"):
                worst = max(case.error(expm(case.a)) / case.floor for case in suite)
            cells[name] = (
                f"{worst:.1f}" if worst < 10 else f"{worst:.0f}" if worst < 1e4 else f"{worst:.0e}"
            )
        print(*cells.values(), sep=" | ")
        yield {"cells": cells}
