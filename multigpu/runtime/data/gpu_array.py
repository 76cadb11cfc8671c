"""`GpuArray`, the type of our chunks on GPU workers: a CuPy array that mixes with NumPy's.

CuPy refuses NumPy operands, which Dask hands it in ``x + numpy_array`` or ``x + da.eye(n)``. Each
call here is CuPy's own, tried again with those operands on the device, so the work stays there.

The class is made on first use, since CuPy may be missing. Without a GPU its name gives `Chunk`, and
values that arrive from the workers become NumPy arrays. The name must not hold "cupy", or Dask
would call CuPy's functions directly.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

import dask
import distributed
import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize

from multigpu.backend.protocol import Array, is_column_major
from multigpu.backend.select import backend_of, cuda_backend, has_gpu, is_cupy, to_host
from multigpu.runtime import dask_compat

_BINARY = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]
_OPERATORS = [f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")] + [
    f"__{name}__" for name in ["lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"]
]
_AS_THEY_ARE = {"get", "set", "view", "reduced_view"}
_REFUSALS = TypeError, ValueError, AttributeError, NotImplementedError
_REMEDY = (
    "this array is on a GPU, where CuPy computes; if CuPy cannot do this, bring the array to the "
    "host with mg.to_numpy(x), or its chunks with x.map_blocks(mg.to_numpy)"
)


class Chunk:
    """What `GpuArray` adds to CuPy's array, apart from its methods and operators."""

    __slots__ = ()
    __array_priority__ = 101

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        dispatch = partial(
            cuda_backend().xp.ndarray.__array_ufunc__, unwrapped(self), ufunc, method
        )
        inputs = tuple(map(_listed, inputs))
        result = _call(self, dispatch, inputs, options)
        return _unless_missing(result, ufunc, tuple(map(type, inputs)))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        def dispatch(*args: Any, **options: Any) -> Any:
            plain = unwrapped(self)
            return type(plain).__array_function__(plain, function, types, args, options)

        return _unless_missing(_call(self, dispatch, args, options), function, types)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("this array is on a GPU, so NumPy needs a copy; leave out copy=False")
        if (x := to_host(self)).size > 1:
            with suppress(ValueError):
                _warn_of_host_once(distributed.get_worker().address)
        return np.asarray(x, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (to_host(self),)


def __getattr__(name: str) -> type:
    if name != "GpuArray":
        raise AttributeError(name)
    return gpu_array_type() if has_gpu() else Chunk


@cache
def gpu_array_type() -> type:
    from dask.array import dispatch

    base = cuda_backend().xp.ndarray
    names = [name for name in dir(base) if name[0] != "_" and name not in _AS_THEY_ARE]
    methods = {
        name: _method(getattr(base, name), name in _OPERATORS)
        for name in (*names, *_OPERATORS, "__getitem__", "__setitem__")
        if callable(getattr(base, name, None))
    }
    dispatch.concatenate_lookup.register(Chunk, lambda *a, **k: np.concatenate(*a, **k))
    dispatch.tensordot_lookup.register(Chunk, np.tensordot)
    dispatch.take_lookup.register(Chunk, np.take)
    dispatch.einsum_lookup.register(Chunk, _einsum)
    return type("GpuArray", (Chunk, base), {"__module__": __name__, "__slots__": (), **methods})


def wrapped(x: Any) -> Any:
    """Return a CuPy array as a `GpuArray` of the same memory, and anything else as it is."""
    return x.view(type=gpu_array_type()) if is_cupy(x) and not isinstance(x, Chunk) else x


def unwrapped(x: Any) -> Any:
    return backend_of(x).asarray(x) if isinstance(x, Chunk) else x


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to a value, or to all that its lists, tuples and dicts hold."""
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(mapped(function, item) for item in value))
    return function(value)


def _method(function: Callable[..., Any], is_operator: bool) -> Callable[..., Any]:
    @wraps(function)
    def method(self: Chunk, *args: Any, **options: Any) -> Any:
        if is_operator and any(map(dask.is_dask_collection, args)):
            return NotImplemented  # CuPy would put a plain array into Dask's graph.
        return _call(
            self, function, (self, *(map(_listed, args) if is_operator else args)), options
        )

    return method


def _listed(operand: Any) -> Any:
    return np.asarray(operand) if isinstance(operand, list | tuple) else operand


def _call(chunk: Chunk, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Host arrays are uploaded only if CuPy refuses them, since some, such as shapes, must stay."""
    given: dict[int, Any] = {}

    def as_plain(x: Any, upload: bool) -> Any:
        if isinstance(x, Chunk) or (upload and type(x) in (np.ndarray, np.memmap)):
            given[id(plain := backend_of(chunk).asarray(x))] = x
            return plain
        return x

    def as_given(x: Any) -> Any:
        if not is_cupy(x) or (original := given.get(id(x))) is None:
            return wrapped(x)
        if isinstance(original, np.ndarray) and original.flags.writeable:
            original[...] = to_host(x)  # It is the call's output.
        return original

    for upload in (False, True):
        given.clear()
        plain_args, plain_options = mapped(partial(as_plain, upload=upload), (args, options))
        try:
            result = function(*plain_args, **plain_options)
            break
        except _REFUSALS as error:
            if upload:
                error.add_note(_REMEDY)
                raise
    if result is None and plain_args:  # The call has changed its first argument in place.
        as_given(plain_args[0])
    return mapped(as_given, result)


def _unless_missing(result: Any, function: Any, types: Any) -> Any:
    """Leave the call to another kind of array, if there is one."""
    ours = np.ndarray, np.generic, int, float, complex, cuda_backend().xp.ndarray
    if result is NotImplemented and all(issubclass(kind, ours) for kind in types):
        raise TypeError(f"CuPy has no {function.__name__}: {_REMEDY}")
    return result


def _einsum(*args: Any, casting: object = None, order: object = None, **options: Any) -> Any:
    """CuPy has neither of the options that Dask always passes."""
    return np.einsum(*args, **options)


@cache
def _warn_of_host_once(worker: str) -> None:
    distributed.warn(
        f"a function on worker {worker} takes only NumPy arrays, so chunks are copied from the GPU "
        "and it runs on the CPU; use CuPy's function, or say so with x.map_blocks(mg.to_numpy)"
    )


def _arrived(x: Array) -> Any:
    if has_gpu():
        return wrapped(cuda_backend().asarray(x))
    return np.require(x, requirements="W") if x.ndim else x[()]


@dask_serialize.register(Chunk)
def _serialize(chunk: Array) -> tuple[dict[str, Any], list[Any]]:
    """What a worker spills lies in pinned memory, from where a run pages it at the bus's speed."""
    x = to_host(chunk, pinned=True)
    order = "F" if is_column_major(x) else "C"
    header = {"shape": x.shape, "dtype": x.dtype.str, "order": order, dask_compat.UPLOAD: True}
    return header, [x.ravel(order).view(np.uint8).data]


@dask_deserialize.register(Chunk)
def _deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
    x = np.frombuffer(frames[0], header["dtype"]).reshape(header["shape"], order=header["order"])
    return _arrived(x) if header[dask_compat.UPLOAD] else x


@dask_compat.cuda_serialize.register(Chunk)
def _serialize_for_ucx(chunk: Array) -> tuple[dict[str, Any], list[Any]]:
    return dask_compat.cuda_dumps(unwrapped(chunk))


@dask_compat.cuda_deserialize.register(Chunk)
def _deserialize_from_ucx(header: dict[str, Any], frames: list[Any]) -> Any:
    return wrapped(dask_compat.cuda_loads(header, frames))
