"""Strong scaling of Cholesky and LU in float64 on this host's GPUs, beside cuSOLVERMp."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import multigpu as mg
from benchmarks import cusolvermp, grids, harness
from benchmarks.cusolvermp import NAMES, Case, Grid, PeerError, Tuned, parse_grid, positive
from multigpu.backend.cuda.driver import visible_gpus


def gpu_counts(asked: Sequence[int] | None, grid: Grid | None, gpus: int) -> list[int]:
    """Return the numbers of GPUs to measure on, in rising order."""
    if not gpus:
        raise ValueError("no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    usual = [1, math.prod(grid)] if grid else [*(2**k for k in range(gpus.bit_length())), gpus]
    counts = sorted(set(asked or usual))
    if counts[-1] > gpus:
        raise ValueError(
            f"{counts[-1]} workers need as many GPUs, and this host shows {gpus}; "
            "workers that share a GPU say nothing about scaling"
        )
    if grid and math.prod(grid) not in counts:
        raise ValueError(f"--grid {grid[0]}x{grid[1]} needs {math.prod(grid)} among --gpus")
    return counts


def _peers(n: int, used: Sequence[tuple[str, Grid]]) -> dict[tuple[str, Grid], Tuned]:
    """Time cuSOLVERMp on each grid. A failure on one grid does not cost the others' results."""
    timings = {}
    for grid in dict.fromkeys(grid for _, grid in used):
        cases = [Case(name, n) for name in NAMES if (name, grid) in used]
        try:
            for case, timing in cusolvermp.run(grid, cases, gpus=math.prod(grid)):
                timings[case.name, grid] = timing
        except PeerError as error:
            print(error, file=sys.stderr)
    return timings


def compare(n: int, counts: Sequence[int], grid: Grid | None) -> list[dict]:
    """Return a row for each factorization and count. Efficiency is relative to the first count."""
    mine = {}
    # The workers stop before the peer starts, because their pools keep the GPUs' memory.
    with mg.start(counts[-1], backend="cuda") as cluster:
        for name in NAMES:
            for count in counts:
                forced = grid if grid and math.prod(grid) == count else None
                mine[name, count] = grids.ours(cluster, name, n, count, forced)
    peers = _peers(n, [(name, used) for (name, _), (_, used) in mine.items()])

    rows = []
    for (name, count), (timing, (p, q)) in mine.items():
        theirs, (first, first_grid) = peers.get((name, (p, q))), mine[name, counts[0]]
        where = f"{count} GPU{'s' * (count > 1)}, {p}×{q}"
        line = grids.comparison(name, n, where, timing, theirs)
        line["efficiency"] = first.median * counts[0] / (timing.median * count)
        if theirs and (their_first := peers.get((name, first_grid))):
            line["peer"]["efficiency"] = their_first.median * counts[0] / (theirs.median * count)
        rows.append({**line, "gpus": count, "grid": [p, q]})
    return rows


def report(rows: Sequence[dict]) -> str:
    def cells(side: dict) -> list[str]:
        formats = {"median_seconds": ".4f", "efficiency": ".0%", "error": ".0e"}
        return [format(side[key], spec) if key in side else "-" for key, spec in formats.items()]

    own = "seconds", "efficiency", "error"
    lines = [["work", *own, *(f"peer's {title}" for title in own), "speed ÷ peer's"]]
    for line in rows:
        peer = line.get("peer", {})
        ratio = f"{peer['median_seconds'] / line['median_seconds']:.2f}" if peer else "-"
        lines.append([line["work"], *cells(line), *cells(peer), ratio])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--n", type=positive, default=32768, help="the matrices' order (%(default)s)")
    add("--gpus", type=positive, nargs="+", help="the numbers of GPUs (1, 2, 4, ... and all)")
    add("--grid", type=parse_grid, metavar="PxQ", help="the grid for P×Q GPUs (the library's)")
    add("--out", type=Path, metavar="FOLDER", help="save scaling.json there")
    arguments = parser.parse_args()
    try:
        counts = gpu_counts(arguments.gpus, arguments.grid, len(visible_gpus()))
        if arguments.n < counts[-1]:
            raise ValueError(f"--n must be at least the number of GPUs, {counts[-1]}")
        cusolvermp.load()
    except (ValueError, PeerError) as error:
        parser.error(str(error))
    rows = compare(arguments.n, counts, arguments.grid)
    print(f"\n{report(rows)}")
    if arguments.out:
        harness.save(arguments.out, "scaling", harness.gpu_name(), rows)
    if not all("peer" in line for line in rows):
        sys.exit("cuSOLVERMp failed on some grids; its messages are above")


if __name__ == "__main__":
    main()
