"""Matrix Market files.

SciPy reads them, but stops each number at the first character that it does not know, so that
``1,5`` and ``1.0D+02`` would both be read as 1. Every line is therefore checked first.
"""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse

from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.files.text import INTEGER, REAL, error_at, exact_integer, lines_of, spelled

_INDEX = r"[+-]?\d{1,18}"
_VALUES = {
    "real": [REAL],
    "double": [REAL],
    "integer": [INTEGER],
    "unsigned-integer": [r"\+?\d+"],
    "complex": [REAL, REAL],
    "pattern": [],
}
_BANNER = re.compile(
    rf"%?%matrixmarket\s+matrix\s+(coordinate|array)\s+({'|'.join(_VALUES)})"
    r"\s+(general|symmetric|skew-symmetric|hermitian)"
)


def read(path: Path, *, exact: bool = False) -> Any:
    """A NumPy array for the array form, and a SciPy sparse array for the coordinate form.

    With `exact`, a dense array of Python integers for either.
    """
    lines = [(number, " ".join(line.split())) for number, line in lines_of(path)]
    number, banner = lines[0] if lines else (1, "")
    if not (found := _BANNER.fullmatch(banner)) or found.group(1, 2) == ("array", "pattern"):
        expected = "a banner such as '%%MatrixMarket matrix coordinate real general'"
        raise error_at(path, number, f"expected {expected}, not {banner[:80]!r}")
    form, field, symmetry = found.groups()
    body = [(number, line) for number, line in lines[1:] if not line.startswith("%")]
    if not body:
        raise error_at(path, lines[-1][0], "the file ends before the line of sizes")

    sparse = form == "coordinate"
    _check(path, body[:1], [r"\d{1,18}"] * (2 + sparse), "whole numbers for the sizes")
    _check(path, body[1:], [_INDEX] * 2 * sparse + _VALUES[field], f"numbers for a {field} entry")
    rows, columns, *listed = map(int, body[0][1].split())
    if symmetry != "general" and rows != columns:
        raise error_at(path, body[0][0], f"a {symmetry} matrix cannot be {rows} by {columns}")
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    promised = listed[0] if sparse else rows * columns if symmetry == "general" else triangle
    if promised != len(body) - 1:
        cause = f"the sizes call for {promised} entries, but {len(body) - 1} follow"
        raise error_at(path, body[0][0], cause)
    if sparse and symmetry != "general":
        _check_one_triangle(path, body[1:], symmetry)
    if exact:
        return _exactly(path, body, (rows, columns), found.groups())
    if not rows * columns and not promised:
        return (scipy.sparse.coo_array if sparse else np.empty)((rows, columns))

    entries = "\n".join(line for _, line in body).replace("d", "e").replace("+", "")
    text = f"%%MatrixMarket matrix {form} {field} {symmetry}\n{entries}\n"
    try:
        matrix = scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False)
    except (ValueError, OverflowError) as error:
        located = re.match(r"Line (\d+): (.*)", str(error))
        at, cause = (int(located[1]) - 2, located[2]) if located else (0, str(error))
        raise error_at(path, body[min(at, len(body) - 1)][0], cause) from None
    if np.isinf(matrix.data if sparse else matrix).any():
        _check_range(path, body[1:])
    return matrix


def _check_range(path: Path, entries: list[tuple[int, str]]) -> None:
    for number, line in entries:
        for word in line.split():
            if "inf" not in word and np.isinf(float(word.replace("d", "e"))):
                raise error_at(path, number, f"{word[:80]!r} is beyond the range of float64")


def _exactly(
    path: Path, body: list[tuple[int, str]], shape: tuple[int, int], kind: tuple[str, ...]
) -> Array:
    (form, field, symmetry), (rows, columns) = kind, shape
    if field == "complex":
        raise error_at(path, 1, "expected whole numbers, not complex ones")
    if 8 * max(rows, 1) * max(columns, 1) > (free := CPU.memory().free):
        cause = f"a dense {rows} by {columns} matrix takes more than the {free:,} free bytes"
        raise error_at(path, body[0][0], cause)
    skew, out = symmetry == "skew-symmetric", np.zeros(shape, object)
    places = (
        (i, j) for j in range(columns) for i in range((j + skew) * (symmetry != "general"), rows)
    )
    for number, line in body[1:]:
        words = line.split()
        i, j = next(places) if form == "array" else (int(words[0]) - 1, int(words[1]) - 1)
        if not (0 <= i < rows and 0 <= j < columns):
            raise error_at(path, number, f"({i + 1}, {j + 1}) is out of bounds")
        value = 1 if field == "pattern" else exact_integer(path, number, words[-1])
        out[i, j] += value
        if i != j and symmetry != "general":
            out[j, i] += -value if skew else value
    return out


def _check(path: Path, lines: list[tuple[int, str]], fields: list[str], what: str) -> None:
    matches = re.compile(" ".join(fields), re.ASCII).fullmatch
    for number, line in lines:
        if not matches(line):
            raise error_at(path, number, f"expected {len(fields)} {what}, not {line[:80]!r}")


def _check_one_triangle(path: Path, entries: list[tuple[int, str]], symmetry: str) -> None:
    """An entry listed on both sides of the diagonal would be counted twice."""
    seen = set()
    for number, line in entries:
        i, j = map(int, line.split()[:2])
        if i != j and (j, i) in seen:
            cause = f"a {symmetry} file lists ({i}, {j}) and ({j}, {i}); keep one triangle"
            raise error_at(path, number, cause)
        seen.add((i, j))


def write(file: IO[bytes], x: Any) -> None:
    """A matrix, dense or sparse, whose dtype may be Python's integers."""
    if scipy.sparse.issparse(x) or (x.size and x.dtype.kind != "O"):
        scipy.io.mmwrite(file, x, symmetry="general")
        return
    file.write(f"%%MatrixMarket matrix array integer general\n{len(x)} {x.shape[1]}\n".encode())
    for column in x.T if x.size else ():
        file.write("".join(f"{spelled(value)}\n" for value in column).encode())
