"""Stand-ins for NVIDIA's libraries, which imitate machines that the tests do not run on."""

import ctypes
import importlib.util
import pkgutil
import sys
from operator import attrgetter
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

from multigpu.backend import cuda
from multigpu.backend.cuda import nvml


def load(monkeypatch, name, imports):
    """Return a private copy of a CUDA backend module, whose imports are replaced by `imports`."""
    spec = importlib.util.find_spec(f"multigpu.backend.cuda.{name}")
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        for imported, imitation in imports.items():
            patch.setitem(sys.modules, imported, imitation)
        spec.loader.exec_module(module)
    return module


class NVMLError(Exception):
    pass


class NoPermission(NVMLError):
    pass


class FabricInfo(ctypes.Structure):
    _fields_ = (
        ("clusterUuid", ctypes.c_uint8 * 2),
        ("cliqueId", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
    )


def imitate_nvml(monkeypatch, cards):
    """`cards` maps each bus id to None if it is hidden, or else to a dict.

    That may hold `links` (up or not), `mig`, and `fabric` (its cluster, clique and state).
    A card under MIG does not tell its memory.
    """

    def handle(bus):
        if cards.get(bus) is None:
            raise NVMLError("no permission")
        return bus

    def link_state(bus, link):
        if link >= len(cards[bus].get("links", ())):
            raise NVMLError("not supported")
        return int(cards[bus]["links"][link])

    def fabric(bus, out):
        if "fabric" not in cards[bus]:
            raise NVMLError("not supported")
        out._obj.clusterUuid[1], out._obj.cliqueId, out._obj.state = cards[bus]["fabric"]

    def memory(bus):
        if cards[bus].get("mig"):
            raise NoPermission

    pynvml = SimpleNamespace(
        NVMLError=NVMLError,
        NVMLError_NoPermission=NoPermission,
        nvmlDeviceGetMemoryInfo=memory,
        NVML_NVLINK_MAX_LINKS=18,
        NVML_GPU_FABRIC_STATE_COMPLETED=3,
        c_nvmlGpuFabricInfo_t=FabricInfo,
        nvmlDeviceGetGpuFabricInfo=fabric,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda index: handle(list(cards)[index]),
        nvmlDeviceGetHandleByPciBusId=handle,
        nvmlDeviceGetUUID=lambda bus: f"GPU-{bus}",
        nvmlDeviceGetMigMode=lambda bus: [cards[bus].get("mig", 0), 0],
        nvmlDeviceGetNvLinkState=link_state,
    )
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.setattr(nvml, "_started", lambda: pynvml)


def imitate_rmm(monkeypatch, layers, total, free=None):
    """Return the pool's module, for a GPU of `total` bytes and a worker that has an allocator.

    That is given from the driver upwards, as in ``["Cuda", ("Pool", initial_bytes)]``.
    """

    class Adaptor:
        def __init__(self, upstream, size=None):  # A pool with a maximum would free its blocks.
            self.get_upstream = lambda: upstream
            self.pool_size = self.get_allocation_limit = lambda: size
            self.allocation_counts = SimpleNamespace(current_bytes=0)

    kinds = {name: type(name, (), {}) for name in ("Cuda", "Managed", "Async")}
    kinds |= {name: type(name, (Adaptor,), {}) for name in ("Pool", "Limiting")}
    resource, rmm, cupy = kinds[layers[0]](), MagicMock(), MagicMock()
    for name, size in layers[1:]:
        resource = kinds[name](resource, size)
    rmm.mr.get_current_device_resource.return_value = resource
    rmm.mr.CudaMemoryResource, rmm.mr.PoolMemoryResource = kinds["Cuda"], kinds["Pool"]
    rmm.mr.LimitingResourceAdaptor, rmm.mr.StatisticsResourceAdaptor = kinds["Limiting"], Adaptor
    cupy.cuda.runtime.memGetInfo.return_value = total if free is None else free, total
    ipc = SimpleNamespace(
        Shareable=SimpleNamespace(**{n: n for n in ("NEVER", "WHILE_ALLOCATED", "ALWAYS")})
    )
    imports = {"cupy": cupy, "rmm": rmm, "rmm.allocators.cupy": MagicMock()}
    return load(monkeypatch, "pool", imports | {"multigpu.backend.cuda.ipc": ipc})


class DeviceArray(np.ndarray):
    """A NumPy array with the members of CuPy's that a library's caller uses."""

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


def at_address(address, shape, dtype, strides=None):
    """Return the array that a library sees behind a pointer."""
    interface = {"data": (address, False), "shape": shape, "strides": strides, "version": 3}
    interface["typestr"] = np.dtype(dtype).str
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def load_on_host(monkeypatch, name, bindings, **neighbours):
    """Like `load`, with CuPy's arrays in the host's memory and `bindings` for nvmath's.

    Every other module of the CUDA backend is a mock, unless it is among `neighbours`.
    """
    cupy = MagicMock()
    for function in ("empty", "zeros", "asarray"):
        make = getattr(np, function)
        setattr(cupy, function, lambda *given, make=make: make(*given).view(DeviceArray))
    package = MagicMock(**neighbours)
    imports = {"cupy": cupy, "nvmath.bindings": bindings, "multigpu.backend.cuda": package}
    for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}."):
        imports[module.name] = attrgetter(module.name.removeprefix(f"{cuda.__name__}."))(package)
    return load(monkeypatch, name, imports)
