"""The lines of a text file, and the numbers in them as people and programs write them."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from decimal import Decimal, InvalidOperation
from pathlib import Path

from multigpu.backend.select import CPU
from multigpu.errors import FormatError

UNSIGNED = r"(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[ed][+-]?[0-9]+)?|inf(?:inity)?|nan)"
REAL = rf"[+-]?{UNSIGNED}"
INTEGER = r"[+-]?[0-9]+"
_COMPLEX = rf"(?:{REAL}(?:\+?-|\+)|[+-]?){UNSIGNED}[ij]"
is_real = re.compile(REAL).fullmatch
is_integer = re.compile(INTEGER).fullmatch
is_complex = re.compile(rf"{_COMPLEX}|\({_COMPLEX}\)").fullmatch

_WORKSPACE = 32
"""Reading text takes up to this many times its size."""
_LARGEST_EXPONENT = 9999


def most_text_bytes() -> int:
    return CPU.memory().free // _WORKSPACE


def text_of(path: Path) -> bytes:
    """Return a file's text as UTF-8, with a line feed between lines. The file may be gzipped."""
    most = most_text_bytes()
    with path.open("rb") as file:
        stream = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        unpacked = io.BytesIO()
        try:
            while unpacked.tell() <= most and (more := stream.read(2**20)):
                unpacked.write(more)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path}: the compressed data is damaged ({error})") from None
    if len(data := unpacked.getvalue()) > most:
        raise FormatError(
            f"{path}: text may take 1/{_WORKSPACE} of the free memory, {most:,} bytes, and this "
            "is more; use .npy, .zarr or .npz"
        )
    if not data.isascii():
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        data = text.replace("\N{MINUS SIGN}", "-").encode()
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.removesuffix(b"\x1a")


def lines_of(path: Path) -> list[tuple[int, str]]:
    """Return the file's non-blank lines in lower case, each with its line number."""
    lines = text_of(path).decode().lower().split("\n")
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]


def error_at(path: Path, line: int, cause: str) -> FormatError:
    return FormatError(f"{path}, line {line}: {cause}")


def exact_integer(path: Path, line: int, text: str) -> int:
    """From a `REAL`. Decimal, unlike int, takes any number of digits."""
    try:
        value = Decimal(text.replace("d", "e"))
        exponent = value.as_tuple().exponent
        if isinstance(exponent, int) and abs(exponent) <= max(_LARGEST_EXPONENT, len(text)):
            numerator, denominator = value.as_integer_ratio()
            if denominator == 1:
                return numerator
    except InvalidOperation:
        pass
    raise error_at(path, line, f"expected a whole number, not {text[:80]!r}")


def spelled(value: complex) -> str:
    """A Python number, with all the digits that it takes to read it back."""
    if isinstance(value, complex):
        return f"{value.real!r}{value.imag:+}j"
    return repr(value) if isinstance(value, float) else format(Decimal(value), "f")
