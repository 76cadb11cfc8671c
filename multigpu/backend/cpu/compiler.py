"""Compiling loops with Numba, at their first call for each dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: object) -> Any:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True, **options)
    except RuntimeError:  # there is no folder to cache it in
        return numba.njit(function, nogil=True, error_model="numpy", **options)
