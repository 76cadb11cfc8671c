"""Tables of numbers as text: CSV, TSV, and columns between spaces.

pandas and NumPy must be told a file's dialect, and read a file in another one wrongly or in part.
Here a line is skipped only if it cannot be a row, and whatever could be read two ways is refused.
"""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import IO

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.files.dialect import ADVICE, Row, rows_of, with_points
from multigpu.files.text import INTEGER, REAL, UNSIGNED, error_at, exact_integer, lines_of, spelled
from multigpu.runtime.facts import counted

_COMPLEX = rf"(?:{REAL}(?:\+?-|\+)|[+-]?){UNSIGNED}[ij]"
_is_real = re.compile(REAL).fullmatch
_is_integer = re.compile(INTEGER).fullmatch
_is_complex = re.compile(rf"{_COMPLEX}|\({_COMPLEX}\)").fullmatch
_FAULT = r"#(?:n/?[av]\b|[^\W\d_][\w/]*[!?]|#+(?=[,;\t]+[-+.0-9#]))"
"""What spreadsheets write in place of a number."""
_is_comment = re.compile(rf"\s*(?!{_FAULT})[#%]").match
_is_like_a_number = re.compile(
    rf"[\W_]*\d|{_FAULT}|\W*(?:n/?a|null|none|true|false|nan|inf|infinity)\W*$|[+-][ij]$|[-?.*]+$"
).match
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}


def read(path: Path, *, decimal: str | None = None, exact: bool = False) -> Array:
    """Always a matrix. With `exact`, one of Python integers."""
    lines = lines_of(path)
    comments = {number for number, line in lines if _is_comment(line)}
    rows, delimiter = rows_of(path, [line for line in lines if line[0] not in comments], decimal)
    rows = [row for row in rows if any(row.cells)]
    if not rows:
        raise error_at(path, 1, "the file holds no numbers")
    rows = _without_margins(path, *_body(path, rows))
    _check_shape(path, rows, delimiter, comments)
    if len(rows[0].cells) == 1 and (quoted := [n for n, line in lines if line.strip() == '""']):
        raise _not_a_number(path, Row(quoted[0], [""]), "")
    rows = with_points(path, rows, delimiter, decimal)
    _check_first_row(path, rows)
    if exact:
        return np.array([[_integer(path, row, c) for c in row.cells] for row in rows], object)
    x = np.array([[_number(path, row, cell) for cell in row.cells] for row in rows])
    if (abs(x.real) >= 2**53).any() and all(_is_integer(c) for row in rows for c in row.cells):
        whole = [[_integer(path, row, cell) for cell in row.cells] for row in rows]
        if all(-(2**63) <= value < 2**63 for row in whole for value in row):
            return np.array(whole, np.int64)
    return x


def _body(path: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header, and the rows without the labels that an empty corner announces."""
    width = sum(map(bool, rows[-1].cells))
    first = next((i for i, row in enumerate(rows) if not _is_heading(row, width)), None)
    if first is None:
        raise error_at(path, rows[-1].line, f"expected numbers, not {rows[-1].cells[0][:80]!r}")
    (corner, *names), below = rows[first].cells, rows[first + 1 :]
    if not corner and _counts_columns(names) and below and all(row.cells[0] for row in below):
        first += 1  # the header that pandas writes for columns without names
    header, body = rows[first - 1].cells if first else [], rows[first:]
    if len(header) == len(body[0].cells) > 1 and not header[0] and all(header[1:]):
        return header[1:], [Row(row.line, row.cells[1:]) for row in body]
    labels = [row.cells[0] for row in body]
    numbered = _counts_columns(labels) or _counts_columns(["0", *labels])
    if len(header) == len(body[0].cells) - 1 > 1 and numbered and len(body) > 1 and all(header):
        cause = "its first cell may be a row's number, as the header names one column fewer"
        raise error_at(path, body[0].line, f"{cause}; remove that column, or the header")
    if header and set(header) <= {"i", "j"} and any(map(_is_complex, rows[-1].cells)):
        raise error_at(path, rows[first - 1].line, "a header, or numbers? Write 1i for i")
    return header, body


def _is_heading(row: Row, width: int) -> bool:
    """A row with a slip in it is not one. A title may hold numbers, if too few to make a row."""
    cells = list(filter(None, row.cells))
    if not (count := sum(bool(_is_like_a_number(c) or _is_complex(c)) for c in cells)):
        return True
    worded = not _is_real(cells[0]) and any(
        re.search(r"[^\W\d_]{3}", cell) and not re.search("nan|inf", cell) for cell in cells
    )
    return worded and len(cells) != width and count < max(2, width - 1) and count < width


def _counts_columns(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(i) for i in range(len(cells))]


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


def _check_shape(path: Path, rows: list[Row], delimiter: str, comments: set[int]) -> None:
    width = len(rows[0].cells)
    for row in rows:
        if (count := len(row.cells)) != width:
            cause = f"it has {counted(count, 'cell')}, but line {rows[0].line} has {width}"
            if delimiter == "," and max(count, width) == 2:
                cause += f"; if commas mark decimals, {ADVICE}"
            raise error_at(path, row.line, cause)
    if width == 1:
        between = set(range(rows[0].line, rows[-1].line))
        if blank := between - comments - {row.line for row in rows}:
            cause = (
                "in a single column, a blank line may be a missing number; fill it, or remove it"
            )
            raise error_at(path, min(blank), cause)


def _check_first_row(path: Path, rows: list[Row]) -> None:
    """pandas names columns 0, 1, 2 unless told not to."""
    first, *rest = rows
    others = (cell for row in rest for cell in row.cells)
    if rest and _counts_columns(first.cells) and not any(map(_is_integer, others)):
        cause = "it may be a header that numbers the columns"
        raise error_at(path, first.line, f"{cause}; remove it, or if it is a row write 0 as 0.0")


def _number(path: Path, row: Row, cell: str) -> complex:
    value: complex
    if _is_real(cell):
        value = float(cell.replace("d", "e"))
    elif _is_complex(cell):
        value = complex(cell.strip("()")[:-1].replace("d", "e").replace("+-", "-") + "j")
    else:
        raise _not_a_number(path, row, cell)
    if (math.isinf(value.real) or math.isinf(value.imag)) and "inf" not in cell:
        raise error_at(path, row.line, f"{cell[:80]!r} is beyond the range of float64")
    return value


def _integer(path: Path, row: Row, cell: str) -> int:
    if not (_is_real(cell) or _is_complex(cell)):
        raise _not_a_number(path, row, cell)
    return exact_integer(path, row.line, cell)


def _not_a_number(path: Path, row: Row, cell: str) -> ValueError:
    which = f"cell {row.cells.index(cell) + 1}"
    if not cell:
        return error_at(path, row.line, f"{which} is empty; write 0 or nan there")
    advice = "correct it, or put # before a line that is not a row"
    return error_at(path, row.line, f"{which}, {cell[:80]!r}, is not a number; {advice}")


def write(file: IO[bytes], x: Array, ending: str) -> None:
    """A matrix that is not empty."""
    for row in x:
        cells = [spelled(value) for value in row.tolist()]
        file.write(f"{_DELIMITERS[ending].join(cells)}\n".encode())
