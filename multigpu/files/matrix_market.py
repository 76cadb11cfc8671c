"""Matrix Market files.

SciPy reads them, but stops each number at the first character that it does not know, so that
``1,5`` and ``1.0D+02`` would both be read as 1. Every line is therefore checked first.
"""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from multigpu.errors import FormatError

_INTEGER = r"[+-]?\d+"
_REAL = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][+-]?\d+)?|inf(?:inity)?|nan)"
_VALUES = {
    "real": [_REAL],
    "double": [_REAL],
    "integer": [_INTEGER],
    "unsigned-integer": [r"\+?\d+"],
    "complex": [_REAL, _REAL],
    "pattern": [],
}
_BANNER = re.compile(
    rf"%?%matrixmarket\s+matrix\s+(coordinate|array)\s+({'|'.join(_VALUES)})"
    r"\s+(general|symmetric|skew-symmetric|hermitian)"
)


def read(path: Path) -> Any:
    """A NumPy array for the array form, and a SciPy sparse array for the coordinate form."""
    lines = _lines(path)
    number, banner = lines[0] if lines else (1, "")
    if not (found := _BANNER.fullmatch(banner)) or found.group(1, 2) == ("array", "pattern"):
        expected = "a banner such as '%%MatrixMarket matrix coordinate real general'"
        raise _error(path, number, f"expected {expected}, not {banner[:80]!r}")
    form, field, symmetry = found.groups()
    body = [(number, line) for number, line in lines[1:] if not line.startswith("%")]
    if not body:
        raise _error(path, lines[-1][0], "the file ends before the line of sizes")

    sparse = form == "coordinate"
    _check(path, body[:1], [r"\d{1,18}"] * (2 + sparse), "whole numbers for the sizes")
    _check(path, body[1:], [_INTEGER] * 2 * sparse + _VALUES[field], f"numbers for a {field} entry")
    rows, columns, *listed = map(int, body[0][1].split())
    if symmetry != "general" and rows != columns:
        raise _error(path, body[0][0], f"a {symmetry} matrix cannot be {rows} by {columns}")
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    promised = listed[0] if sparse else rows * columns if symmetry == "general" else triangle
    if promised != len(body) - 1:
        cause = f"the sizes call for {promised} entries, but {len(body) - 1} follow"
        raise _error(path, body[0][0], cause)
    if not rows * columns and not promised:
        return np.empty((rows, columns))

    entries = "\n".join(line for _, line in body).replace("d", "e").replace("+", "")
    text = f"%%MatrixMarket matrix {form} {field} {symmetry}\n{entries}\n"
    try:
        matrix = scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False)
    except (ValueError, OverflowError) as error:
        located = re.match(r"Line (\d+): (.*)", str(error))
        at, cause = (int(located[1]) - 2, located[2]) if located else (0, str(error))
        raise _error(path, body[min(at, len(body) - 1)][0], cause) from None
    if sparse and symmetry != "general":
        _check_one_triangle(path, body[1:], symmetry)
    return matrix


def _lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, numbered, in lower case and with single spaces."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise FormatError(f"{path}: the compressed data is damaged ({error})") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").lower()
    lines = (" ".join(line.split()) for line in re.split(r"\r\n|\r|\n", text))
    return [(number, line) for number, line in enumerate(lines, start=1) if line]


def _check(path: Path, lines: list[tuple[int, str]], fields: list[str], what: str) -> None:
    matches = re.compile(" ".join(fields), re.ASCII).fullmatch
    for number, line in lines:
        if not matches(line):
            raise _error(path, number, f"expected {len(fields)} {what}, not {line[:80]!r}")


def _check_one_triangle(path: Path, entries: list[tuple[int, str]], symmetry: str) -> None:
    """An entry listed on both sides of the diagonal would be counted twice."""
    seen = set()
    for number, line in entries:
        i, j = map(int, line.split()[:2])
        if i != j and (j, i) in seen:
            cause = f"a {symmetry} file lists ({i}, {j}) and ({j}, {i}); keep one triangle"
            raise _error(path, number, cause)
        seen.add((i, j))


def _error(path: Path, line: int, cause: str) -> FormatError:
    return FormatError(f"{path}, line {line}: {cause}")
