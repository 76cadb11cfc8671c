"""Checking the lines of a Matrix Market file's entries, at about the speed at which SciPy parses.

SciPy stops each number at the first character that it does not know, so that ``1,5`` and
``1.0D+02`` would both be read as 1. Every line is therefore checked first, by its outline: the line
with each run of digits as one 0. Millions of lines have only a few outlines.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from multigpu.errors import FormatError
from multigpu.files.text import error_at

_BLOCK_BYTES = 2**18
"""So much text stays in the processor's cache between the passes over it."""
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_D_AS_E = bytes.maketrans(b"dD", b"ee")
_FORTRAN = re.compile(rb"[dD]|(?<![eE])\+")
_UNUSUAL = re.compile(rb"[^\t -~]|%")


def words_of(line: bytes) -> list[str]:
    return line.decode().lower().split()


def is_content(words: list[str]) -> bool:
    """Whether a line is neither blank nor a comment."""
    return bool(words) and not words[0].startswith("%")


def check_line(path: Path, number: int, words: list[str], fields: list[str], what: str) -> None:
    if not _matches(words, fields):
        line = " ".join(words)[:80]
        raise error_at(path, number, f"expected {len(fields)} {what}, not {line!r}")


def _matches(words: list[str], fields: list[str]) -> bool:
    return bool(re.fullmatch(" ".join(fields), " ".join(words), re.ASCII))


class Lines(NamedTuple):
    """The lines of `text` from the byte `start` on, the first of which has the number `first`."""

    path: Path
    text: bytes
    start: int = 0
    first: int = 1

    def each(self) -> Iterator[tuple[list[str], int, Lines]]:
        """Yield the words of each line, its number, and the lines that follow it."""
        start, number = self.start, self.first
        while start < len(self.text):
            end = self._end_of_line(start)
            yield words_of(self.text[start:end]), number, self._replace(start=end, first=number + 1)
            start, number = end, number + 1

    def entries(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the words of each line that holds an entry."""
        first = self.first
        for block in self._blocks():
            for number, words in enumerate(map(words_of, block.splitlines()), first):
                if is_content(words):
                    yield number, words
            first += block.count(b"\n")

    def error_at_entry(self, index: int, cause: str) -> FormatError:
        number = next(number for i, (number, _) in enumerate(self.entries()) if i == index)
        return error_at(self.path, number, cause)

    def copy_checked(self, out: IO[bytes], fields: list[str], what: str) -> int:
        """Write the same number of lines, as SciPy needs them. Return how many are entries."""
        first, count = self.first, 0
        for block in self._blocks():
            outlines = _outline(block).splitlines()
            distinct = {outline: words_of(outline) for outline in set(outlines)}
            kinds = {outline for outline, words in distinct.items() if is_content(words)}
            if bad := {outline for outline in kinds if not _matches(distinct[outline], fields)}:
                i = next(i for i, outline in enumerate(outlines) if outline in bad)
                check_line(self.path, first + i, words_of(block.splitlines()[i]), fields, what)
            first += len(outlines)
            all_entries = len(kinds) == len(distinct)
            count += len(outlines) if all_entries else sum(map(kinds.__contains__, outlines))
            if any(map(_UNUSUAL.search, distinct)):
                rows = (words * is_content(words) for words in map(words_of, block.splitlines()))
                block = "".join(f"{' '.join(words)}\n" for words in rows).encode()
            out.write(block.translate(_D_AS_E, b"+") if any(map(_FORTRAN.search, kinds)) else block)
        return count

    def _blocks(self) -> Iterator[bytes]:
        start = self.start
        while start < len(self.text):
            end = self._end_of_line(start + _BLOCK_BYTES)
            yield self.text[start:end]
            start = end

    def _end_of_line(self, position: int) -> int:
        return self.text.find(b"\n", position) + 1 or len(self.text)


def _outline(block: bytes) -> bytes:
    codes = np.frombuffer(block, np.uint8)
    digit, keep = codes - ord("0") < 10, np.ones(len(codes), bool)
    keep[1:] = ~(digit[1:] & digit[:-1])
    return codes.compress(keep).tobytes().translate(_DIGITS_AS_ZERO)
