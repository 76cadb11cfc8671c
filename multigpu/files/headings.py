"""What a table has beside its numbers: comments, titles, headers and the labels of rows."""

from __future__ import annotations

import re
from itertools import groupby
from pathlib import Path

from multigpu.files.dialect import ADVICE, Line, Row
from multigpu.files.text import error_at, is_complex, is_integer, is_real

_FAULT = (
    r"#(?:nv\b|[^\W\d_]/[^\W\d_]\b|[¡¿]?[^\W\d_][\w/]*(?:[!?]|\s[!?]\s*(?:[,;\t]|$))"
    r"|(?:#+|[^\W\d_]\w*)(?=[,;\t]+[-+.0-9#]))"
)
"""What spreadsheets write in place of a number, in any language."""
is_comment = re.compile(rf"\s*(?!{_FAULT})[#%]").match
may_be_a_fault = re.compile(r"\s*#(?:#+|[^\W\d_]\w*)[,;\s]*").fullmatch
_is_like_a_number = re.compile(
    rf"[\W_]*\d|{_FAULT}|[+-][ij]$|[-?.*]+$|[+-]?(?:∞|nan\w?\()|err:\d"
    r"|\W*(?:n/?a|null|none|missing|true|false|nan|inf|infinity)\W*$"
).match
_is_word = re.compile(r"(?!.*(?:nan|inf)).*[^\W\d_]{3}").match
_starts_quoted = re.compile(r'"[^",.]*"[^"]+').fullmatch


def check_one_matrix(path: Path, lines: list[Line]) -> None:
    """Octave's comments say what its numbers are: maybe a diagonal, or several variables."""
    if lines and lines[0][1].startswith("# created by octave"):
        kinds = [(n, line[8:].strip()) for n, line in lines if line.startswith("# type: ")]
        for i, (number, kind) in enumerate(kinds):
            if i or not re.fullmatch("(float )?(complex )?(matrix|scalar)", kind):
                raise error_at(path, number, "expected one full matrix; save it with -ascii")


def split(
    path: Path, rows: list[Row], delimiter: str, lines: list[Line]
) -> tuple[list[str], list[Row]]:
    """The header, and the rows without their labels."""
    width = sum(map(bool, rows[-1].cells))
    first = next((i for i, row in enumerate(rows) if not _is_heading(row, width)), None)
    if first is None:
        raise error_at(path, rows[-1].line, f"expected numbers, not {rows[-1].cells[0][:80]!r}")
    (corner, *names), below = rows[first].cells, rows[first + 1 :]
    if not corner and counts_columns(names) and below and _are_labels(below, 0):
        first += 1  # the header that pandas writes for columns without names
    if not first:
        return [], rows
    header, body = rows[first - 1].cells, rows[first:]
    if set(header) <= {"i", "j"} and any(map(is_complex, rows[-1].cells)):
        raise error_at(path, rows[first - 1].line, "a header, or numbers? Write 1i for i")
    if len(header) == len(body[0].cells) - 1 and all(header):
        text = dict(lines)  # R's write.table quotes the names and the labels, and no number
        quoted = text[rows[first - 1].line].count('"') == 2 * len(header)
        if quoted and all(_starts_quoted(text[row.line]) for row in body):
            return header, [Row(row.line, row.cells[1:]) for row in body]
        _check_short_header(path, body, delimiter)
    return _without_labels(path, rows[:first], body)


def _is_heading(row: Row, width: int) -> bool:
    """A row with a slip in it is not one. A title may hold numbers, if too few to make a row."""
    cells = list(filter(None, row.cells))
    if not (count := sum(bool(_is_like_a_number(c) or is_complex(c)) for c in cells)):
        return True
    if is_real(cells[0]) or not any(map(_is_word, cells)) or len(cells) == width:
        return False
    runs = groupby(cells, lambda cell: bool(is_real(cell) or is_complex(cell)))
    longest = max((len(list(run)) for numbers, run in runs if numbers), default=0)
    prose = len(cells) > width and bool(_is_word(cells[0])) and longest < max(1, width - 1)
    return prose or count < min(max(2, width - 1), width)


def counts_columns(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(i) for i in range(len(cells))]


def _are_labels(rows: list[Row], column: int) -> bool:
    """Whether that column counts the rows, or holds no number."""
    cells = ["".join(row.cells[column : column + 1]) for row in rows]
    named = all(cell and not (is_real(cell) or is_complex(cell)) for cell in cells)
    return named or counts_columns(cells) or counts_columns(["0", *cells])


def _check_short_header(path: Path, body: list[Row], delimiter: str) -> None:
    """A line of one cell fewer than the rows is a title, or a header that leaves out labels."""
    labels = [row.cells[0] for row in body]
    if len(body[0].cells) == 2:
        doubt = delimiter in " \t" and len(body) > 2 and _are_labels(body, 0)
    else:
        tabbed = delimiter == "\t" and all(map(is_integer, labels))
        doubt = tabbed or (len(body) > 1 and _are_labels(body, 0))
    if doubt:
        cause = "its first cell may be a row's number, as the header names one column fewer"
        raise error_at(path, body[0].line, f"{cause}; remove that column, or the header")


def _without_labels(path: Path, above: list[Row], body: list[Row]) -> tuple[list[str], list[Row]]:
    """They are under the empty corner of the last heading that reaches the last column."""
    filled, header = sorted({i for row in body for i, c in enumerate(row.cells) if c}), above[-1]
    start, stop = filled[0], filled[-1] + 1
    header = next((row for row in above[::-1] if any(row.cells[stop - 1 :])), header)
    names = header.cells[start:stop]
    count = sum(map(bool, names))
    if len(names) < stop - start or not 0 < count < len(names) or not all(names[-count:]):
        return above[-1].cells, body
    if count < len(names) - 1 or (count == 1 and not _are_labels(body, start)):
        cause = "the first column has no name, so it may hold labels; name it, or remove it"
        raise error_at(path, header.line, cause)
    return header.cells[start + 1 :], [Row(row.line, row.cells[start + 1 :]) for row in body]


def check_commas(path: Path, header: list[str], rows: list[Row]) -> None:
    """Whole numbers under half as many names may be the two halves of decimals."""
    if 2 * len(header) != len(rows[0].cells):
        return
    wholes = (cell for row in rows for cell in row.cells[::2])
    fractions = (cell for row in rows for cell in row.cells[1::2])
    if all(map(is_integer, wholes)) and all(map(str.isdecimal, fractions)):
        cause = f"commas may mark decimals, as the header names half as many columns; {ADVICE}"
        raise error_at(path, rows[0].line, cause)
