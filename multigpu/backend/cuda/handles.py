"""The cuBLAS, cuSOLVER and cuSPARSE handles of one lane."""

from __future__ import annotations

from nvmath.bindings import cublas, cusolverDn, cusparse

_LIBRARIES = {"blas": cublas, "solver": cusolverDn, "sparse": cusparse}


class Handles:
    """Each is made at its first use, and follows the stream that it is asked for."""

    def __init__(self) -> None:
        self._made: dict[str, int] = {}
        self._streams: dict[str, int] = {}

    def get(self, library: str, stream: int) -> int:
        if library not in self._made:
            self._made[library] = _LIBRARIES[library].create()
        if self._streams.get(library) != stream:
            _LIBRARIES[library].set_stream(self._made[library], stream)
            self._streams[library] = stream
        return self._made[library]

    def make_all(self, stream: int) -> None:
        for library in _LIBRARIES:
            self.get(library, stream)

    def close(self) -> None:
        self._streams.clear()
        while self._made:
            library, handle = self._made.popitem()
            _LIBRARIES[library].destroy(handle)
