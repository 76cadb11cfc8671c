"""Arguments, exit codes and error messages."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import multigpu as mg
from multigpu.cli import demo, scale, solve

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_positive(part.strip()) for part in text.split(",")]


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--workers", type=_positive, metavar="N", help="default: one for each GPU")
    common.add_argument("--backend", choices=("auto", "cuda", "cpu"), default="auto")
    common.add_argument(
        "--scheduler",
        metavar="ADDRESS_OR_FILE",
        help="use a running cluster instead of starting one",
    )
    common.add_argument("--json", action="store_true", help="print the results as JSON")

    parser = argparse.ArgumentParser("multigpu", description="Linear algebra across GPUs.")
    parser.add_argument("--version", action="version", version=f"multigpu {mg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag would make one that scripts rely on ambiguous.
        return commands.add_parser(
            name, parents=[common], help=summary, description=summary, allow_abbrev=False
        )

    command("demo", "Solve three problems sized to this machine.").set_defaults(run=demo.run)
    solver = command("solve", "Solve A X = B, and print the backward error.")
    solver.add_argument("a", type=Path, metavar="A", help="a square matrix: .mtx, .mtx.gz or .npy")
    solver.add_argument("b", type=Path, metavar="B", nargs="?", help="default: A times all ones")
    solver.add_argument("-o", "--output", type=Path, metavar="X.npy", help="where to save X")
    solver.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    solver.add_argument(
        "--assume-a",
        choices=("gen", "pos"),
        default="gen",
        help="pos: positive definite, by Cholesky, from the lower triangle",
    )
    solver.add_argument("--block", type=_positive, metavar="WIDTH", help="of the block columns")
    solver.set_defaults(run=solve.run)
    scaler = command("scale", "Time a routine on more and more workers.")
    scaler.add_argument("routine", nargs="?", choices=list(scale.ROUTINES), default="cholesky")
    scaler.add_argument("-n", type=_positive, help="the order; default: 16384, or 2048 on CPUs")
    scaler.add_argument(
        "--counts", type=_counts, metavar="1,2,4", help="default: doubling up to all"
    )
    scaler.add_argument("--repeats", type=_positive, default=3, metavar="N", help="default: 3")
    scaler.add_argument("--weak", action="store_true", help="grow the work with the workers")
    scaler.add_argument("--block", type=_positive, metavar="WIDTH", help="of the block columns")
    scaler.add_argument(
        "-o", "--output", type=Path, metavar="OUT.csv", help="where to save the table"
    )
    scaler.add_argument("--plot", type=Path, metavar="OUT.png", help="or .pdf or .svg")
    scaler.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    scaler.set_defaults(run=scale.run)
    if argv and argv[0] in commands.choices:  # only so may B follow a flag
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        print("multigpu: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (
        np.linalg.LinAlgError,
        RuntimeError,
        MemoryError,
        ValueError,
        TypeError,
        OSError,
    ) as error:
        print(f"multigpu: {error}", file=sys.stderr)
        failed = isinstance(error, np.linalg.LinAlgError | RuntimeError | MemoryError)
        return FAILED if failed else BAD_INPUT
    return 0
