"""How a table of numbers separates its cells, and marks its decimals."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import NamedTuple

from multigpu.files.text import REAL, UNSIGNED, error_at

Line = tuple[int, str]

_PAIR = re.compile(rf"\( *({REAL}) *, *([+-]?)({UNSIGNED}) *\)")
_SPACED_SIGN = re.compile(rf"(?<=[0-9.fn]) ([+-]) (?={UNSIGNED}[ij])")
_QUOTED = re.compile(r'"[^"]*"')
_NOT_FINITE = re.compile("nan|inf(?:inity)?")
_WORD = re.compile(r"(?![deij])[^\W\d_]|[deij]{2}")
_SEPARATING_COMMA = re.compile(r"(?<![0-9]),|,(?![0-9])|[.,][^\s,.]*,|,[^\s,.]*\.")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}(?:\1[0-9]{3})*(?:[.,][0-9]+)?")
_GAP = re.compile(r"[^ \t][ \t]+[^ \t]")
_PADDED_FRACTION = re.compile(r",0[0-9]|,[0-9]+[ed][+-][0-9]")
ADVICE = "remove marks of thousands, and pass decimal=',' or decimal='.' (or --decimal)"


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows_of(path: Path, lines: list[Line], decimal: str | None) -> tuple[list[Row], str]:
    """The lines' cells, and the delimiter: " " for any run of spaces and tabs."""
    lines = [(number, _joined(line)) for number, line in lines]
    delimiter = _delimiter(path, lines, decimal)
    return [Row(n, _cells(path, n, line, delimiter)) for n, line in lines], delimiter


def _joined(line: str) -> str:
    """With Fortran's (1.0,2.0) and MATLAB's 1 + 2i each as one word."""
    if "(" in line and ";" not in line:
        line = _PAIR.sub(lambda m: f"{m[1]}{m[2] or '+'}{m[3]}j", line)
    return _SPACED_SIGN.sub(r"\1", line) if "i" in line or "j" in line else line


def _delimiter(path: Path, lines: list[Line], decimal: str | None) -> str:
    """Judged by the lines of numbers, since a title may hold anything."""
    if lines and lines[0][1].strip() == "sep=;":  # as spreadsheets are told it
        return ";"
    bare = [(n, _QUOTED.sub(_stand_in, _NOT_FINITE.sub("0", line))) for n, line in lines]
    bare = [(number, line) for number, line in bare if re.search("[0-9]", line)]
    sample = [(n, line) for n, line in bare if not _WORD.search(line)] or bare[-1:]
    if any(";" in line for _, line in sample):
        return ";"
    gaps = [gap for _, line in sample for gap in set(_GAP.findall(line))]
    commas = [(number, line) for number, line in sample if "," in line]
    if commas and not any("\t" in gap and "," not in gap for gap in gaps):
        others = (line for _, line in commas if not _GROUPED.fullmatch(line.strip()))
        if any(map(_SEPARATING_COMMA.search, others)):
            return ","
        if not gaps and _commas_separate(path, commas, decimal):
            return ","
    # Between tabs a cell can be empty, which must not go unnoticed.
    tabs = any("\t" in line for _, line in sample)
    return "\t" if tabs and all("\t" in gap for gap in gaps) else " "


def _stand_in(quoted: re.Match[str]) -> str:
    return '"x"' if _WORD.search(quoted[0]) else '"0"'


def _commas_separate(path: Path, lines: list[Line], decimal: str | None) -> bool:
    """For lines such as 1,5: two numbers, or one?"""
    if decimal:
        return decimal == "."
    padded = [(number, line) for number, line in lines if _PADDED_FRACTION.search(line)]
    if path.suffix.lower() == ".csv" and not padded:
        return True
    number, line = (padded or lines)[0]
    raise error_at(path, number, f"{line.strip()[:80]!r} may be one number or several; {ADVICE}")


def _cells(path: Path, number: int, line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    if '"' in line:
        quoted = re.sub(r'" +(?=[,;\t]|$)', '"', line)
        reader = csv.reader([quoted], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            return [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise error_at(path, number, f"its quotes do not pair up ({error})") from None
    cells = line.split(delimiter)
    return [cell.strip() for cell in (filter(None, cells) if delimiter == " " else cells)]


def with_points(path: Path, rows: list[Row], delimiter: str, decimal: str | None) -> list[Row]:
    """The rows, with a point for their decimal mark. Marks that may group thousands are refused."""
    for mark in "" if decimal else ",." if delimiter == ";" else ",":
        grouped = re.compile(rf"[+-]?[1-9][0-9]{{0,2}}\{mark}[0-9]{{3}}").fullmatch
        marked = [(row.line, cell) for row in rows for cell in row.cells if mark in cell]
        if marked and all(grouped(cell) for _, cell in marked):
            line, cell = marked[0]
            cause = f"the {mark!r} in {cell!r} may mark decimals or thousands"
            raise error_at(path, line, f"{cause}; {ADVICE}")
    with_comma = (cell for row in rows for cell in row.cells if re.search(",[0-9]", cell))
    if (decimal or ("," if next(with_comma, None) else ".")) == ".":
        return rows
    for row in rows:
        for cell in row.cells:
            if "." in cell:
                raise error_at(
                    path, row.line,
                    f"{cell[:80]!r} has a point, but commas mark the decimals; "
                    "use one mark, and none for thousands",
                )  # fmt: skip
    return [Row(row.line, [cell.replace(",", ".") for cell in row.cells]) for row in rows]
