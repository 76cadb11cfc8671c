"""QR and the product in float64, through Dask, beside cuSOLVER and cuBLAS in this process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import cupy

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row, settle, workers_on_one_gpu
from benchmarks.matrices import Matrix, distance, loss_of_orthogonality, right_hand_side

N = 32768
SQUARE, TALL = Matrix(N, N), Matrix(2**22, 256)
B = right_hand_side(N)


def _error_of_tall(factors: Any) -> float:
    return max(TALL.residual(*factors), loss_of_orthogonality(factors[0]))


def error_of_square(c: Any) -> float:
    return distance(mg.matmul(c, B), SQUARE.times(SQUARE.times(B)))


def _geqrf(a: Any) -> Timing:
    import torch

    def error(f: Any) -> float:
        y = torch.as_tensor(B).cuda()[:, None]
        for k in range(0, N, 4096):  # ormqr refuses the whole matrix
            these = slice(k, k + 4096)
            y[k:] = torch.ormqr(f[0][k:, these], f[1][these], y[k:], transpose=True)
        return SQUARE.backward_error(torch.linalg.solve_triangular(f[0], y, upper=True))

    return measure(lambda: torch.geqrf(torch.from_dlpack(a)), error, repeats=3)


def _peers() -> dict[str, tuple[str, Timing]]:
    a, tall = SQUARE.whole(), TALL.whole()
    return {
        "QR": ("torch.geqrf", _geqrf(a)),
        "matmul": ("cuBLAS", measure(lambda: a @ a, error_of_square, repeats=3)),
        "tall": (
            "cupy.linalg.qr",
            measure(lambda: cupy.linalg.qr(tall), _error_of_tall, repeats=5),
        ),
    }


def _rows(cluster: mg.Cluster, who: str, peers: dict[str, tuple[str, Timing]]) -> Iterator[dict]:
    """Several workers take the square matrices as a 2 x 2 grid, and the tall one by rows."""
    square = partial(cluster.using, 4, grid=(2, 2)) if len(cluster.devices) > 1 else nullcontext
    with square():
        a = SQUARE.on_workers()
    tall = mg.asarray(TALL.lazy((2**19, 256)))
    jobs = {
        "QR": (
            f"QR, n={N}",
            lambda: mg.QR(a),
            SQUARE.error_of_factor,
            4 / 3 * N**3,
        ),
        "matmul": (f"matmul, n={N}", lambda: mg.matmul(a, a), error_of_square, 2 * N**3),
        "tall": (
            "qr, 2²²×256 in 8 row chunks",
            lambda: mg.qr(tall),
            _error_of_tall,
            2**24 * 256**2,
        ),
    }
    for name, (work, run, error, flops) in jobs.items():
        with nullcontext() if name == "tall" else square():
            timing = measure(run, error, repeats=7 if name == "tall" else 3, before=settle)
        yield row(f"{work}, {who}", timing, *peers[name], flops=flops)
        peers[name] = "itself on 1 worker", timing


def through_dask() -> Iterator[dict]:
    peers = _peers()
    for workers, who in ((1, "1 worker"), (4, "4 workers sharing the GPU")):
        free_gpu_memory()
        with workers_on_one_gpu(workers) as cluster:
            yield from _rows(cluster, who, peers)
