"""Checking how much work a call does, without timing it."""

import sys
from pathlib import Path

import dask.array as da
import numpy as np

import multigpu as mg


def lines_run(call, package=mg):
    """How many lines of `package` `call` runs on this thread."""
    count, folder, before = 0, str(Path(package.__file__).parent), sys.gettrace()

    def counter(frame, event, argument):
        nonlocal count
        count += 1
        return counter

    sys.settrace(lambda frame, *_: counter if frame.f_code.co_filename.startswith(folder) else None)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def beyond_memory(shape=(10**7, 10**6)):
    """A lazy array of 73 TiB. Its chunks raise, so a call that starts on them takes no memory."""

    def chunk():
        raise AssertionError("a chunk was computed")

    chunks = da.core.normalize_chunks((shape[0] // 4, -1), shape)
    return da.map_blocks(chunk, chunks=chunks, meta=np.empty((0, 0)))
