"""Band systems to test with, of three diagonals or five."""

import numpy as np

import multigpu as mg
from tests.support import random, wide


def solver(operands):
    return mg.solve_tridiagonal if len(operands) == 4 else mg.solve_pentadiagonal


def solve(place, *operands, chunks="auto", **options):
    placed = (x if np.isscalar(x) else place.put(np.asarray(x), chunks) for x in operands)
    return mg.to_numpy(solver(operands)(*placed, **options))


def backward_error(*operands_and_x, axis=-1, periodic=False):
    """The worst over a batch whose operands all broadcast."""
    broadcast = np.broadcast_arrays(*map(wide, operands_and_x))
    *diagonals, b, x = (np.moveaxis(v, axis, -1) for v in broadcast)
    residual, sizes, rows = -b, 0, np.arange(b.shape[-1])
    for k, diagonal in enumerate(diagonals, start=-(len(diagonals) // 2)):
        read = np.where(periodic | ((rows + k >= 0) & (rows + k < len(rows))), diagonal, 0)
        residual, sizes = residual + read * np.roll(x, -k, -1), sizes + abs(read)
    return (abs(residual).max(-1) / (sizes.max(-1) * abs(x).max(-1) + abs(b).max(-1))).max()


def systems(shape, dtype=np.float64, dominant=True, diagonals=3):
    operands = [random(shape, dtype, seed) for seed in range(diagonals + 1)]
    operands[diagonals // 2] += 4 * diagonals * dominant
    return operands
