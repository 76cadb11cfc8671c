"""Variables that are packed or masked by the CF conventions, as xarray writes them to Zarr."""

from __future__ import annotations

import base64
import struct
from pathlib import Path
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.errors import FormatError


class Packing:
    """How the stored numbers of a `zarr.Array` become its values, which have `dtype`."""

    def __init__(self, path: Path, array: Any) -> None:
        self._path, self._attributes = path, dict(array.attrs)
        self._stored: DType = array.dtype.newbyteorder("=")
        self._meant = self._with_sign()
        self._scale, self._offset = self._factor("scale_factor"), self._factor("add_offset")
        marks = [*self._numbers("_FillValue"), *self._numbers("missing_value")]
        # In Zarr 2, and only there, xarray keeps _FillValue as the array's own fill value.
        if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in self._attributes:
            marks += [] if array.fill_value is None else [array.fill_value.item()]
        self._marks = [stored for mark in marks for stored in self._as_stored(mark)]
        self._scaled = self._scale is not None or self._offset is not None
        self.dtype = self._meant
        if self.dtype.kind in "biu" and (self._scaled or self._marks):
            small = self.dtype.itemsize <= 2 and not self._scaled
            self.dtype = np.dtype(np.float32 if small else np.float64)

    def decode(self, stored: Array) -> Array:
        """Return the values, with NaN for those that are masked."""
        stored = np.asarray(stored, self._stored)
        meant = stored.view(self._meant)
        if not (self._scaled or self._marks):
            return meant
        missing, x = np.isin(stored, self._marks), meant.astype(self.dtype)
        x[missing] = np.nan
        if self._meant.kind in "iu" and not self._scaled:
            large = abs(x) >= 2**53
            if x[large].tolist() != meant[large].tolist():
                raise FormatError(
                    f"{self._path}: it marks missing values, so it is read as float64, which would "
                    "round its integers; save it without _FillValue and missing_value"
                )
        try:
            with np.errstate(over="raise"):
                if self._scale is not None:
                    x *= np.float64(self._scale)
                if self._offset is not None:
                    x += np.float64(self._offset)
        except FloatingPointError:
            raise FormatError(
                f"{self._path}: scale_factor and add_offset take it beyond the range of {x.dtype}"
            ) from None
        return x

    def _with_sign(self) -> DType:
        """netCDF 3 has only signed integers, so an attribute says which are unsigned."""
        if "_Unsigned" not in self._attributes or self._stored.kind not in "iu":
            return self._stored
        if (word := str(self._attributes["_Unsigned"]).lower()) not in ("true", "false"):
            raise self._refusal("_Unsigned", "'true' or 'false'")
        return np.dtype(f"{'u' if word == 'true' else 'i'}{self._stored.itemsize}")

    def _factor(self, name: str) -> float | None:
        if name not in self._attributes:
            return None
        if len(numbers := self._numbers(name)) != 1 or not np.isfinite(factor := float(numbers[0])):
            raise self._refusal(name, "one finite number")
        return factor

    def _numbers(self, name: str) -> list[Any]:
        if (value := self._attributes.get(name)) is None:
            return []
        items = value if isinstance(value, list) else [value]
        if name == "_FillValue" and self._stored.kind in "fc":
            try:  # In Zarr 3, xarray writes each part of this one as a double, in base 64.
                parts = (base64.b64decode(item, validate=True) for item in items)
                items = [struct.unpack("<d", part)[0] for part in parts]
            except (TypeError, ValueError, struct.error):
                pass
            else:
                return [complex(*items)] if self._stored.kind == "c" else items
        if not all(isinstance(item, int | float) for item in items):
            raise self._refusal(name, "a number")
        return items

    def _as_stored(self, mark: Any) -> list[Any]:
        """Return the stored number that a mark stands for, unless it can match none."""
        if self._stored.kind in "fc":
            with np.errstate(over="ignore"):
                stored = self._stored.type(mark)
            return [stored] if np.isfinite(stored) or stored.item() == mark else []
        if self._stored.kind == "b":
            return []
        for dtype in self._stored, self._meant:
            if np.iinfo(dtype).min <= mark <= np.iinfo(dtype).max and mark == int(mark):
                return [dtype.type(int(mark)).view(self._stored)]
        return []

    def _refusal(self, name: str, expected: str) -> FormatError:
        return FormatError(
            f"{self._path}: its attribute {name} must be {expected}, "
            f"not {self._attributes[name]!r:.80}; correct it, or save the decoded values"
        )
