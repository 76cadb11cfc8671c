"""Tables of numbers as text: CSV, TSV, and columns between spaces.

pandas and NumPy must be told a file's dialect, and read a file in another one wrongly or in part.
Here a line is skipped only if it cannot be a row, and whatever could be read two ways is refused.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import IO

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.files import headings
from multigpu.files.dialect import ADVICE, Row, rows_of, with_points
from multigpu.files.text import (
    error_at,
    exact_integer,
    is_complex,
    is_integer,
    is_real,
    lines_of,
    spelled,
)
from multigpu.runtime.monitoring.formatting import counted

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}


def read(path: Path, *, decimal: str | None = None, exact: bool = False) -> Array:
    """Always a matrix. With `exact`, one of Python integers."""
    lines = lines_of(path)
    headings.check_one_matrix(path, lines)
    comments = {number: line for number, line in lines if headings.is_comment(line)}
    rows, delimiter = rows_of(path, [line for line in lines if line[0] not in comments], decimal)
    rows = [row for row in rows if any(row.cells)]
    if not rows:
        raise error_at(path, 1, "the file holds no numbers")
    header, rows = headings.split(path, rows, delimiter, lines)
    rows = _without_margins(path, header, rows)
    _check_shape(path, rows, delimiter, comments)
    if delimiter == "," and decimal != "." and any(n == rows[0].line - 1 for n, _ in lines):
        headings.check_commas(path, header, rows)
    if len(rows[0].cells) == 1 and (quoted := [n for n, line in lines if line.strip() == '""']):
        raise _not_a_number(path, Row(quoted[0], [""]), "")
    rows = with_points(path, rows, delimiter, decimal)
    _check_first_row(path, rows)
    if exact:
        return np.array([[_integer(path, row, c) for c in row.cells] for row in rows], object)
    x = np.array([[_number(path, row, cell) for cell in row.cells] for row in rows])
    if (abs(x.real) >= 2**53).any() and all(is_integer(c) for row in rows for c in row.cells):
        whole = [[_integer(path, row, cell) for cell in row.cells] for row in rows]
        if all(-(2**63) <= value < 2**63 for row in whole for value in row):
            return np.array(whole, np.int64)
    return x


def _without_margins(path: Path, header: list[str], rows: list[Row]) -> list[Row]:
    """Spreadsheets pad a table with empty columns, and some programs end each row with a comma."""
    filled = [[i for i, cell in enumerate(row.cells) if cell] for row in rows]
    first = min((some[0] for some in filled if some), default=0)
    last = max((some[-1] for some in filled if some), default=0)
    named = [i for i, name in enumerate(header) if name]
    empty = [header[i] for i in named if not first <= i <= last]
    if empty and len(named) > 1 and len(header) == len(rows[0].cells):
        cause = f"the column {empty[0][:80]!r} is empty; fill it, or remove it"
        raise error_at(path, rows[0].line, cause)
    return [Row(row.line, row.cells[first : last + 1]) for row in rows]


def _check_shape(path: Path, rows: list[Row], delimiter: str, comments: dict[int, str]) -> None:
    width = len(rows[0].cells)
    for row in rows:
        if (count := len(row.cells)) != width:
            cause = f"it has {counted(count, 'cell')}, but line {rows[0].line} has {width}"
            if delimiter == "," and max(count, width) == 2:
                cause += f"; if commas mark decimals, {ADVICE}"
            raise error_at(path, row.line, cause)
    if width == 1:
        between = set(range(rows[0].line, rows[-1].line))
        if blank := between - set(comments) - {row.line for row in rows}:
            cause = (
                "in a single column, a blank line may be a missing number; fill it, or remove it"
            )
            raise error_at(path, min(blank), cause)
        for number, line in comments.items():
            if number > rows[0].line and headings.may_be_a_fault(line):
                raise _not_a_number(path, Row(number, [line]), line)


def _check_first_row(path: Path, rows: list[Row]) -> None:
    """pandas names columns 0, 1, 2 unless told not to."""
    first, *rest = rows
    others = (cell for row in rest for cell in row.cells)
    if rest and headings.counts_columns(first.cells) and not any(map(is_integer, others)):
        cause = "it may be a header that numbers the columns"
        raise error_at(path, first.line, f"{cause}; remove it, or if it is a row write 0 as 0.0")


def _number(path: Path, row: Row, cell: str) -> complex:
    value: complex
    if is_real(cell):
        value = float(cell.replace("d", "e"))
    elif is_complex(cell):
        value = complex(cell.strip("()")[:-1].replace("d", "e").replace("+-", "-") + "j")
    else:
        raise _not_a_number(path, row, cell)
    if (math.isinf(value.real) or math.isinf(value.imag)) and "inf" not in cell:
        raise error_at(path, row.line, f"{cell[:80]!r} is beyond the range of float64")
    return value


def _integer(path: Path, row: Row, cell: str) -> int:
    if not (is_real(cell) or is_complex(cell)):
        raise _not_a_number(path, row, cell)
    return exact_integer(path, row.line, cell)


def _not_a_number(path: Path, row: Row, cell: str) -> ValueError:
    which = f"cell {row.cells.index(cell) + 1}"
    if not cell:
        return error_at(path, row.line, f"{which} is empty; write 0 or nan there")
    advice = "correct it, or put '# ' before a line that is not a row"
    return error_at(path, row.line, f"{which}, {cell[:80]!r}, is not a number; {advice}")


def write(file: IO[bytes], x: Array, ending: str) -> None:
    """A matrix that is not empty."""
    for row in x:
        cells = [spelled(value) for value in row.tolist()]
        file.write(f"{_DELIMITERS[ending].join(cells)}\n".encode())
