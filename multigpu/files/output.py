"""Writing a file so that it appears whole or not at all, and replaces nothing unasked."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DISK_FAULTS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE


def check_writable(path: Path, endings: Sequence[str], *, overwrite: bool) -> None:
    """Raise now what `writing` would raise after the work is done."""
    check_ending(path, endings)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    check_name_is_free(path, overwrite=overwrite)


def check_ending(path: Path, endings: Sequence[str]) -> None:
    if not path.name.lower().endswith(tuple(endings)):
        raise ValueError(f"{path}: the output's name must end in {' or '.join(endings)}")


def check_name_is_free(path: Path, *, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(
            f"{path} exists; choose another name, or pass --overwrite (in Python, overwrite=True)"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}; make it first")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write in {path.parent}; choose another folder")


@contextmanager
def naming(path: Path, draft: Path | None = None) -> Iterator[None]:
    """Put `path` in an error of the disk's that names no file, or only a `draft` of that one."""
    try:
        yield
    except OSError as error:
        nameless = error.errno in DISK_FAULTS and error.filename is None
        if nameless or (draft and str(error.filename).startswith(str(draft))):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextmanager
def writing(path: Path, endings: Sequence[str], *, overwrite: bool) -> Iterator[BinaryIO]:
    check_writable(path, endings, overwrite=overwrite)
    draft = path.absolute().with_name(f".{uuid.uuid4().hex}.partial")
    with naming(path, draft):
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not overwrite:
                path.touch(exist_ok=False)  # claims the name, if nobody has meanwhile
            draft.replace(path)
            sync_folder(path.parent)
        finally:
            draft.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Make its names outlast a power cut, on the disks that can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
