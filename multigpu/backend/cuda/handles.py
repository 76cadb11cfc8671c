"""The cuBLAS, cuSOLVER and cuSPARSE handles of one stream."""

from __future__ import annotations

from nvmath.bindings import cublas, cusolverDn, cusparse

_LIBRARIES = {"blas": cublas, "solver": cusolverDn, "sparse": cusparse}
_WITH_TENSOR_MEMORY, _FIRST_SOUND_CUBLAS = (10, 11), 130_300
"""Blackwell's major compute capabilities that have tensor memory, and the cuBLAS of CUDA 13.2."""


def is_tf32_sound(capability: int, handle: int) -> bool:
    """Return whether TF32 products may run side by side on a GPU of this major capability.

    Earlier releases of cuBLAS can compute them wrongly while another kernel uses tensor memory.
    """
    exposed = capability in _WITH_TENSOR_MEMORY
    return not exposed or cublas.get_version(handle) >= _FIRST_SOUND_CUBLAS


class Handles:
    """Each is made at its first use, and follows the stream that it is asked for."""

    def __init__(self) -> None:
        self._made: dict[str, int] = {}
        self._streams: dict[str, int] = {}
        self._rough = False

    def get(self, library: str, stream: int, rough: bool = False) -> int:
        """With `rough`, cuBLAS may use TF32 for products in single precision."""
        if library not in self._made:
            self._made[library] = _LIBRARIES[library].create()
        if self._streams.get(library) != stream:
            _LIBRARIES[library].set_stream(self._made[library], stream)
            self._streams[library] = stream
        if library == "blas" and rough != self._rough:
            mode = cublas.Math.TF32_TENSOR_OP_MATH if rough else cublas.Math.DEFAULT_MATH
            cublas.set_math_mode(self._made[library], mode)
            self._rough = rough
        return self._made[library]

    def make_all(self, stream: int) -> None:
        for library in _LIBRARIES:
            self.get(library, stream)

    def close(self) -> None:
        self._streams.clear()
        self._rough = False
        while self._made:
            library, handle = self._made.popitem()
            _LIBRARIES[library].destroy(handle)
