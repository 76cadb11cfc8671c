"""One GPU as a `Backend`."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import cupy
import numpy as np

from multigpu.backend.cuda import (
    banded,
    blas,
    cusolvermp,
    eig,
    eigh,
    expm,
    inventory,
    lapack,
    matrices,
    nvml,
    reductions,
    stacks,
    svd,
)
from multigpu.backend.cuda.claim import Claim, is_broken
from multigpu.backend.cuda.constants import Constants
from multigpu.backend.cuda.fused.bands import solve_general_bands
from multigpu.backend.cuda.fused.routines import CudaFused, product
from multigpu.backend.cuda.handles import is_tf32_sound
from multigpu.backend.cuda.host import HOST
from multigpu.backend.cuda.int8 import CudaInt8
from multigpu.backend.cuda.ipc import Ipc
from multigpu.backend.cuda.reflectors import CudaReflectors
from multigpu.backend.cuda.sparse import CudaSparse
from multigpu.backend.cuda.streams import Streams, record, wait_for
from multigpu.backend.fused_protocol import FusedStacks
from multigpu.backend.int8 import Int8
from multigpu.backend.protocol import Array, BackendName, Host, Memory, Reflectors, Svd, Trans
from multigpu.backend.sparse_protocol import Sparse
from multigpu.errors import OutOfMemoryError

if TYPE_CHECKING:
    from multigpu.backend.cuda.pool import Pool

_backends: dict[int, CudaBackend] = {}


def on_device(device: int | None = None) -> CudaBackend:
    """This process's one backend for a GPU, by default the current one."""
    device = cupy.cuda.runtime.getDevice() if device is None else device
    return _backends.get(device) or _backends.setdefault(device, CudaBackend(device))


class CudaBackend:
    name: BackendName = "cuda"
    xp: ModuleType = cupy
    host: Host = HOST
    reflectors: Reflectors = CudaReflectors()

    empty = staticmethod(matrices.empty)
    copy = staticmethod(matrices.copy)
    packed = staticmethod(matrices.packed)
    zero = staticmethod(matrices.zero)
    take_rows = staticmethod(matrices.take_rows)
    put_rows = staticmethod(matrices.put_rows)
    add = staticmethod(matrices.add)
    rotate_rows = staticmethod(matrices.rotate_rows)
    sizes = staticmethod(matrices.sizes)
    record = staticmethod(record)
    wait_for = staticmethod(wait_for)
    largest_eigh = staticmethod(eigh.largest_order)
    is_broken = staticmethod(is_broken)
    matmul_stack = staticmethod(product)
    solve_banded = staticmethod(banded.solve_banded)
    solve_general_bands = staticmethod(solve_general_bands)
    matmul_tridiagonal = staticmethod(banded.matmul_tridiagonal)

    def __init__(self, device: int) -> None:
        self.device = device
        self.pool: Pool | None = None
        self.ipc: Ipc | None = None
        self._streams = Streams()
        self._lock = threading.RLock()
        self.constant = Constants().get
        self.stream, self.timer = self._streams.stream, self._streams.timer
        self.synchronize = self._streams.synchronize
        self.int8: Int8 = CudaInt8(partial(self._streams.handle, "blas", exact=True))
        # Only data-centre cards run FP64 at speed; the others emulate its tensor instruction.
        runtime = cupy.cuda.runtime
        ratio = runtime.deviceGetAttribute(
            runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio, device
        )
        self._capability = int(cupy.cuda.Device(device).compute_capability) // 10
        self.tensor = self._capability >= 8 and ratio <= 4
        of_sparse = partial(self._streams.handle, "sparse")
        self.sparse: Sparse = CudaSparse(of_sparse, lambda: self.memory().free, tensor=self.tensor)
        handles = partial(self._streams.handle, exact=True)
        self.fused: FusedStacks | None = CudaFused(handles, tensor=self.tensor)

    def serve(self, sharers: int, maximum_pool: int | None) -> Pool:
        """Become a worker's backend: one pool for the process, all handles, and IPC."""
        from multigpu.backend.cuda.pool import Pool

        inventory.check_dealt(self.device, self.describe()["id"])
        self.pool = self.pool or Pool(sharers, maximum_pool)
        self.ipc = self.ipc or Ipc(shareable=self.pool.shareable)
        self._streams.make_handles()
        return self.pool

    def close(self) -> None:
        with self._lock:
            self._streams.close()
            if self.ipc:
                self.ipc.keep_only(())

    def describe(self) -> dict[str, str]:
        name = cupy.cuda.runtime.getDeviceProperties(self.device)["name"].decode()
        bus = cupy.cuda.Device(self.device).pci_bus_id
        return {"name": name, "id": inventory.device_id(self.device, name, bus)}

    def memory(self) -> Memory:
        if self.pool:
            return self.pool.memory()
        with cupy.cuda.Device(self.device):
            pool = cupy.get_default_memory_pool()
            used = pool.used_bytes()
            reachable = pool.total_bytes() + cupy.cuda.runtime.memGetInfo()[0]
            return Memory(used, max(0, min(reachable, pool.get_limit() or reachable) - used))

    def utilisation(self) -> float | None:
        return nvml.utilisation(cupy.cuda.Device(self.device).pci_bus_id)

    def explain(self, error: MemoryError) -> MemoryError:
        """Our error for a refusal by CuPy's or RMM's allocator, and any other as it is."""
        found = re.search(
            r"(?:memory allocating|failed to allocate) ([\d,.]+) ?([KMGT]?)", str(error)
        )
        if not found:
            return error
        needed = float(found[1].replace(",", "")) * 1024 ** " KMGT".index(found[2] or " ")
        return OutOfMemoryError(int(needed), self.memory().free, "the GPU")

    def asarray(self, x: Array) -> Array:
        if isinstance(x, cupy.ndarray):
            return x if type(x) is cupy.ndarray else x.view(type=cupy.ndarray)
        with cupy.cuda.Device(self.device):
            if isinstance(x, np.ndarray | np.generic):
                return HOST.upload(x)
            # DLPack cannot carry the flags by which PyTorch defers a conjugation or a negation.
            for resolve in ("resolve_conj", "resolve_neg"):
                x = getattr(x, resolve)() if hasattr(x, resolve) else x
            return cupy.from_dlpack(x)

    def recycling(self) -> AbstractContextManager[None]:
        return self.pool.recycling() if self.pool else nullcontext()

    def download(self, x: Array, *, pinned: bool = False) -> Array:
        with cupy.cuda.Device(self.device):
            return HOST.download(self.asarray(x), pinned=pinned)

    def task(self) -> Claim:
        return Claim(self.device, self._lock, self._streams, self.explain)

    def gemm(
        self,
        alpha: int,
        a: Array,
        b: Array,
        beta: int,
        out: Array,
        *,
        trans_a: Trans = "N",
        trans_b: Trans = "N",
    ) -> None:
        blas.gemm(self._streams.handle("blas"), alpha, a, b, beta, out, (trans_a, trans_b))

    def modular(self) -> ModuleType:
        from multigpu.backend.cuda import modular

        return modular

    @contextmanager
    def roughly(self) -> Iterator[None]:
        self._streams.rough = is_tf32_sound(self._capability, self._streams.handle("blas"))
        try:
            yield
        finally:
            self._streams.rough = False

    def herk(self, alpha: int, a: Array, beta: int, out: Array) -> None:
        blas.herk(self._streams.handle("blas"), alpha, a, beta, out)

    def trsm(
        self,
        a: Array,
        b: Array,
        *,
        lower: bool,
        trans: Trans = "N",
        unit: bool = False,
        right: bool = False,
    ) -> None:
        blas.trsm(self._streams.handle("blas"), a, b, lower, trans, unit, right)

    def potrf(self, a: Array) -> Callable[[], int | None]:
        return lapack.start_potrf(self._streams.handle("solver"), a)

    def getrf(self, a: Array) -> Array:
        return lapack.getrf(partial(self._streams.handle, exact=True), a)

    def geqrf(self, a: Array) -> Array:
        return lapack.geqrf(self._streams.handle("solver"), a)

    def potrf_stack(self, a: Array) -> Array:
        return stacks.potrf(self._streams.handle, a)

    def getrf_stack(self, a: Array) -> Array:
        return stacks.getrf(self._streams.handle, a)

    def trsm_stack(
        self, a: Array, b: Array, *, lower: bool, trans: Trans = "N", unit: bool = False
    ) -> None:
        stacks.trsm(self._streams.handle, a, b, lower, trans, unit)

    def geqrf_stack(self, a: Array) -> Array:
        return stacks.geqrf(self._streams.handle, a)

    def eigh_stack(self, a: Array, *, vectors: bool) -> Array:
        return eigh.eigh(self._streams.handle("solver"), a, vectors)

    def eig_stack(self, a: Array, *, vectors: bool) -> tuple[Array, Array]:
        return eig.eig(partial(self._streams.handle, "solver"), a, vectors)

    def cusolvermp(self) -> ModuleType | None:
        return cusolvermp if cusolvermp.is_installed() else None

    def svd_stack(self, a: Array, *, vectors: bool) -> Svd:
        return svd.svd(self._streams.handle("solver"), a, vectors)

    def tridiagonalize_stack(self, a: Array) -> tuple[Array, Array]:
        return reductions.tridiagonalize(self._streams.handle("solver"), a)

    def bidiagonalize_stack(self, a: Array) -> tuple[Array, Array, Array]:
        return reductions.bidiagonalize(self._streams.handle("solver"), a)

    def expm(self, a: Array) -> Array:
        return expm.expm(a, self._streams.handle, tensor=self.tensor)
