"""Matrix Market files. SciPy parses the entries as a plain list, which is checked and laid out."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.files.entry_lines import Lines, check_line, is_content
from multigpu.files.text import INTEGER, REAL, error_at, exact_integer, spelled, text_of

_VALUES = {
    "real": [REAL],
    "double": [REAL],
    "integer": [INTEGER],
    "unsigned-integer": [r"\+?\d+"],
    "complex": [REAL, REAL],
    "pattern": [],
}
_BANNER = re.compile(
    rf"%?%matrixmarket matrix (coordinate|array) ({'|'.join(_VALUES)})"
    r" (general|symmetric|skew-symmetric|hermitian)"
)
_SKEW = "skew-symmetric"


class _Header(NamedTuple):
    sparse: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    promised: int
    """How many entries are listed."""
    line: int
    """The number of the line of sizes."""


def read(path: Path, *, exact: bool = False) -> Any:
    """A NumPy array for the array form, and a SciPy sparse array for the coordinate form.

    With `exact`, a dense array of Python integers for either.
    """
    header, body = _header_of(path)
    text, (rows, columns) = io.BytesIO(), header.shape
    # The list's length is known only after the copy, so the line of sizes is padded to one width.
    text.write(_plain_header(header, 0))
    fields = [INTEGER] * 2 * header.sparse + _VALUES[header.field]
    count = body.copy_checked(text, fields, f"numbers for a {header.field} entry")
    # Older writers list the zero diagonal of a dense skew-symmetric matrix.
    optional = rows if header.symmetry == _SKEW and not header.sparse else 0
    if count not in (header.promised, header.promised + optional):
        cause = f"the sizes call for {header.promised} entries, but {count} follow"
        raise error_at(path, header.line, cause)
    if not (exact or count or rows * columns):
        return (scipy.sparse.coo_array if header.sparse else np.empty)(header.shape)

    values, places = _exactly(header, body) if exact else _parsed(header, body, text, count)
    if header.symmetry == "general" and not header.sparse:
        return np.ascontiguousarray(values.reshape(columns, rows).T)
    if not header.sparse:
        places = np.triu_indices(rows, int(count < rows * (rows + 1) // 2))[::-1]
    if header.symmetry != "general":
        _check_diagonal(header, body, values, *places)
        _check_one_triangle(header, body, *places)
        values, places = _mirrored(header, body, values, *places)
    if header.sparse and not exact:
        return scipy.sparse.coo_array((values, places), header.shape)
    out = np.zeros(header.shape, values.dtype)
    if header.sparse:
        np.add.at(out, places, values)
    else:
        out[places] = values
    return out


def _header_of(path: Path) -> tuple[_Header, Lines]:
    """Return what the banner and the line of sizes say, and the lines after them."""
    lines = (line for line in Lines(path, text_of(path)).each() if line[0])
    words, number, _ = next(lines, ([], 1, None))
    banner = " ".join(words)
    if not (found := _BANNER.fullmatch(banner)) or found.group(1, 2) == ("array", "pattern"):
        expected = "a banner such as '%%MatrixMarket matrix coordinate real general'"
        raise error_at(path, number, f"expected {expected}, not {banner[:80]!r}")
    sparse, field, symmetry = found[1] == "coordinate", found[2], found[3]
    for words, number, body in lines:
        if not is_content(words):
            continue
        check_line(path, number, words, [r"\d{1,18}"] * (2 + sparse), "whole numbers for the sizes")
        rows, columns, *listed = map(int, words)
        if symmetry != "general" and rows != columns:
            raise error_at(path, number, f"a {symmetry} matrix cannot be {rows} by {columns}")
        triangle = rows * (rows + (-1 if symmetry == _SKEW else 1)) // 2
        promised = listed[0] if sparse else rows * columns if symmetry == "general" else triangle
        return _Header(sparse, field, symmetry, (rows, columns), promised, number), body
    raise error_at(path, number, "the file ends before the line of sizes")


def _plain_header(header: _Header, count: int) -> bytes:
    """Return two lines that make the entries a general matrix, or if dense a single column."""
    form, sizes = ("coordinate", (*header.shape, count)) if header.sparse else ("array", (count, 1))
    line = " ".join(map(str, sizes))
    return f"%%MatrixMarket matrix {form} {header.field} general\n{line:64}\n".encode()


def _parsed(header: _Header, body: Lines, text: io.BytesIO, count: int) -> tuple[Array, Any]:
    """Return the values in the file's order, and for the coordinate form their rows and columns."""
    empty = not (count or header.sparse)  # SciPy's process would die of a column with no rows.
    text.write(b"\n0 0\n" if empty else b"\n")
    text.seek(0)
    text.write(_plain_header(header, count + empty))
    text.seek(0)
    try:
        listed = scipy.io.mmread(text, spmatrix=False)
    except (ValueError, OverflowError) as error:
        located = re.match(r"Line (\d+): (.*)", str(error))
        after, cause = (int(located[1]) - 2, located[2]) if located else (0, str(error))
        raise error_at(body.path, header.line + after, cause) from None
    values = listed.data if header.sparse else listed[:count, 0]
    if len(infinite := np.flatnonzero(np.isinf(values))):
        _check_range(body, set(infinite.tolist()))
    return values, listed.coords if header.sparse else None


def _check_range(body: Lines, infinite: set[int]) -> None:
    for index, (number, words) in enumerate(body.entries()):
        for word in words if index in infinite else ():
            if "inf" not in word and np.isinf(float(word.replace("d", "e"))):
                raise error_at(body.path, number, f"{word[:80]!r} is beyond the range of float64")


def _exactly(header: _Header, body: Lines) -> tuple[Array, Any]:
    """As `_parsed`, with Python's integers."""
    path, (rows, columns) = body.path, header.shape
    if header.field == "complex":
        raise error_at(path, 1, "expected whole numbers, not complex ones")
    if 8 * max(rows, 1) * max(columns, 1) > (free := CPU.memory().free):
        cause = f"a dense {rows} by {columns} matrix takes more than the {free:,} free bytes"
        raise error_at(path, header.line, cause)
    values, places = [], []
    for number, words in body.entries():
        if header.sparse:
            i, j = (exact_integer(path, number, word) for word in words[:2])
            if not (0 < i <= rows and 0 < j <= columns):
                raise error_at(path, number, f"({words[0][:80]}, {words[1][:80]}) is out of bounds")
            places.append((i - 1, j - 1))
        values.append(1 if header.field == "pattern" else exact_integer(path, number, words[-1]))
    return np.array(values, object), tuple(np.array(places, np.int64).reshape(-1, 2).T)


def _check_diagonal(header: _Header, body: Lines, values: Array, i: Array, j: Array) -> None:
    if header.symmetry == "symmetric":
        return
    diagonal, skew = np.flatnonzero(i == j), header.symmetry == _SKEW
    part = values[diagonal] if skew else values[diagonal].imag
    if len(wrong := diagonal[part != 0]):
        n, must = i[wrong[0]] + 1, "zero" if skew else "real"
        cause = f"the diagonal of a {header.symmetry} matrix is {must}, but ({n}, {n}) is not"
        raise body.error_at_entry(wrong[0], f"{cause}; correct it, or the banner")


def _check_one_triangle(header: _Header, body: Lines, i: Array, j: Array) -> None:
    """An entry listed on both sides of the diagonal would be counted twice."""
    if not ((upper := i < j).any() and (i > j).any()):
        return
    low, high = np.minimum(i, j), np.maximum(i, j)
    order = np.lexsort((low, high))
    before, after = order[:-1], order[1:]
    same = (low[before] == low[after]) & (high[before] == high[after])
    if len(twice := after[same & (upper[before] != upper[after])]):
        row, column = i[index := twice.min()] + 1, j[index] + 1
        cause = f"a {header.symmetry} file lists ({row}, {column}) and ({column}, {row})"
        raise body.error_at_entry(index, f"{cause}; keep one triangle")


def _mirrored(header: _Header, body: Lines, values: Array, i: Array, j: Array) -> tuple[Array, Any]:
    """Return the entries of one triangle, followed by those of the other."""
    off = i != j
    other = values[off].conj() if header.symmetry == "hermitian" else values[off]
    if header.symmetry == _SKEW:
        if values.dtype.kind in "iu":  # where a negation can wrap around
            wraps = (values != 0) & ((values > 0) == (-values > 0))
            if wraps.any():
                cause = f"the negative of this entry is beyond the range of {values.dtype}"
                raise body.error_at_entry(wraps.argmax(), cause)
        other = -other
    places = np.concatenate((i, j[off])), np.concatenate((j, i[off]))
    return np.concatenate((values, other)), places


def write(file: IO[bytes], x: Any) -> None:
    """A matrix, dense or sparse, whose dtype may be Python's integers."""
    if scipy.sparse.issparse(x) or (x.size and x.dtype.kind != "O"):
        scipy.io.mmwrite(file, x, symmetry="general")
        return
    file.write(f"%%MatrixMarket matrix array integer general\n{len(x)} {x.shape[1]}\n".encode())
    for column in x.T if x.size else ():
        file.write("".join(f"{spelled(value)}\n" for value in column).encode())
