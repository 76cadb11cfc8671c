"""`multigpu solve`: one linear system from files."""

from __future__ import annotations

import json
import math
import sys
import time
import warnings
from argparse import Namespace
from pathlib import Path

import numpy as np
import scipy.sparse

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.cli.workers import cluster_for, describe
from multigpu.dense.checks import check_matrix, check_sides
from multigpu.files import formats
from multigpu.files.saving import check_output
from multigpu.runtime.operands import as_operand, common_dtype

_ROWS_AT_ONCE = 1024


def run(arguments: Namespace) -> None:
    if arguments.output:
        check_output(arguments.output, formats.DENSE, overwrite=arguments.overwrite)
    a = _dense(arguments.a)
    check_matrix(a, None, square=True)
    if arguments.assume_a == "pos":  # the matrix that the factorization sees
        below = np.tril(a, -1)
        a = below + below.conj().T + np.diag(a.diagonal().real)
    with np.errstate(all="ignore"):
        b = _dense(arguments.b) if arguments.b else a.sum(axis=1, dtype=common_dtype(a))
    check_sides(a.shape, b)
    if b.ndim > 2:
        raise ValueError(f"B must be a vector or a matrix, not of shape {b.shape}")

    with cluster_for(arguments) as cluster, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mg.IllConditionedWarning)
        placed, start = mg.asarray(a), time.perf_counter()
        x = mg.to_numpy(mg.solve(placed, b, assume_a=arguments.assume_a, block=arguments.block))
        seconds, where = time.perf_counter() - start, describe(cluster)
    for warning in caught:
        print(f"multigpu: warning: {warning.message}", file=sys.stderr)
    if not np.isfinite(x).all():
        raise np.linalg.LinAlgError(f"the solution overflows {x.dtype}; scale A or B")
    if arguments.output:
        mg.save(arguments.output, x, overwrite=arguments.overwrite)

    report = {
        "n": len(a),
        "right_hand_sides": math.prod(b.shape[1:]),
        "dtype": str(x.dtype),
        "seconds": seconds,
        "backward_error": backward_error(a, x, b),
        "ill_conditioned": any(w.category is mg.IllConditionedWarning for w in caught),
        "output": arguments.output and str(arguments.output),
    }
    if arguments.json:
        print(json.dumps(report))
        return
    print(f"solved {len(a)} x {len(a)} {x.dtype} in {seconds:.3g} s, with {where}")
    print(f"backward error {report['backward_error']:.2e}")
    if arguments.output:
        print(f"wrote {arguments.output}")


def _dense(path: Path) -> Array:
    x = mg.load(path)
    if scipy.sparse.issparse(x):
        needed, free = math.prod(x.shape) * x.dtype.itemsize, CPU.memory().free
        if needed > free:
            raise mg.OutOfMemoryError(needed, free, f"the host, for {path} as a dense matrix,")
        x = x.toarray()
    return mg.to_numpy(as_operand(x, str(path)))


def backward_error(a: Array, x: Array, b: Array) -> float:
    """The worst, over the columns, of |b - a x| / (|a| |x| + |b|) in the infinity norm."""
    if not x.size:
        return 0.0
    x, b = (v.reshape(len(a), -1).astype(np.result_type(x, np.float64)) for v in (x, b))
    norm, residual = 0.0, np.zeros(x.shape[1])
    for start in range(0, len(a), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        part = a[rows].astype(x.dtype)
        norm = max(norm, np.abs(part).sum(axis=1).max())
        residual = np.maximum(residual, np.abs(b[rows] - part @ x).max(axis=0))
    scale = norm * np.abs(x).max(axis=0) + np.abs(b).max(axis=0)
    return float((residual / np.where(scale, scale, 1)).max())
