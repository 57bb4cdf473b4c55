"""See any of the caller's memory as an array, without copying it."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from model_runtime._core import capi as _capi
from model_runtime._core.cuda import CudaArray
from model_runtime._errors import InvalidTensorError
from shm.tensors import dlpack

Array = np.ndarray | CudaArray


class RawBytes(np.ndarray):
    """Flat memory that came with no element type, and so takes the type and shape that the model wants."""


class ArrayHolder(_capi.BufferExporter):
    """An object of ours that stands for an array, and lends it through every usual protocol."""

    def _held(self) -> Array:
        raise NotImplementedError

    def _on_host(self) -> np.ndarray:
        array = self._held()
        if isinstance(array, CudaArray):
            raise TypeError("this memory is on a GPU; wrap it with cupy.asarray")
        return array.view(np.ndarray) if isinstance(array, RawBytes) else array

    def __buffer__(self, flags: int) -> memoryview:
        array = self._on_host()
        try:
            return array.data
        except ValueError:
            return flat_bytes(array).data  # The protocol has no format for bfloat16 or float8.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.asarray(self._on_host(), dtype)
        return array.copy() if copy else array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._held().__cuda_array_interface__  # type: ignore[union-attr]


def as_array(data: Any, nbytes: int | None = None) -> Array:
    """Wrap contiguous memory, or its first `nbytes`."""
    array = _from_capsule(data, nbytes) if type(data) is _capi.CAPSULE_TYPE else _wrap(data)
    if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
        raise _strided()
    if nbytes is None or nbytes == array.nbytes:
        return array
    if not 0 <= nbytes <= array.nbytes:
        raise InvalidTensorError(f"it has {array.nbytes} bytes, so {nbytes} of them cannot be used")
    if isinstance(array, CudaArray):
        raise InvalidTensorError("a part of a GPU array cannot be given by size; pass a slice of it")
    return flat_bytes(array)[:nbytes].view(RawBytes)


def _wrap(data: Any) -> Array:
    if isinstance(data, RawBytes | CudaArray):
        return data
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    if isinstance(data, ArrayHolder):
        return data._held()
    interface = getattr(data, "__cuda_array_interface__", None)
    if interface is not None and "V" not in interface["typestr"]:
        return _from_cuda_interface(data, interface)
    try:
        view = memoryview(data)
    except (TypeError, BufferError):
        pass
    except ValueError as error:  # a closed mmap, or a released memoryview
        raise InvalidTensorError(f"it has no memory ({error})") from error
    else:
        if not view.c_contiguous:
            raise _strided()
        untyped = view.ndim == 1 and view.format.lstrip("<>@=") in ("B", "c")
        return np.frombuffer(view, np.uint8).view(RawBytes) if untyped else np.asarray(view)
    if hasattr(data, "__dlpack__"):
        return _from_dlpack(data)
    if hasattr(data, "__array_interface__"):
        return np.asarray(data)
    raise InvalidTensorError(f"it is a {type(data).__name__}; pass a NumPy array, a buffer or a DLPack array")


def _from_cuda_interface(data: Any, interface: dict[str, Any]) -> CudaArray:
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    _require_contiguous(shape, interface.get("strides"), dtype.itemsize)
    address, read_only = interface["data"]
    device_id = data.__dlpack_device__()[1] if hasattr(data, "__dlpack_device__") else None
    return CudaArray(address, shape, dtype, device_id, not read_only, data)


def _from_dlpack(data: Any) -> Array:
    try:
        export = dlpack.export(data)
    except BufferError as error:
        raise InvalidTensorError(str(error)) from error
    if export.gpu is None:
        return export.on_host()
    _require_contiguous(export.shape, export.strides, export.dtype.itemsize)
    return CudaArray(export.address, export.shape, export.dtype, export.gpu, export.writable, export)


def _require_contiguous(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> None:
    if strides is None or 0 in shape:
        return
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != itemsize:
            raise _strided()
        itemsize *= size


def _strided() -> InvalidTensorError:
    return InvalidTensorError("it is strided; pass C-contiguous memory (np.ascontiguousarray)")


def at_address(address: int, nbytes: int, writable: bool, owner: object) -> np.ndarray:
    if not nbytes:
        return np.empty(0, np.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, not writable), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def flat_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8, np.ndarray)


def is_writable(array: Array) -> bool:
    return array.writable if isinstance(array, CudaArray) else array.flags.writeable


def address_of(array: Array) -> int:
    if isinstance(array, CudaArray):
        return array.address
    try:
        # Three times as fast as `array.ctypes`, but only for writable arrays of NumPy's own types.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type,unused-ignore]
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def overlap(first: Array, second: Array) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    start, other = address_of(first), address_of(second)
    return start < other + second.nbytes and other < start + first.nbytes


# A capsule is a bare pointer. Those made here carry a serial number too, so that their size can be
# checked and their use after the memory has gone is an error. No address has the tag's bits set.
_CAPSULE_TAG = 0xA5D1 << 48
_serials = itertools.count(_CAPSULE_TAG)
_capsule_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_capsule_serials: dict[int, int] = {}


def to_capsule(array: Array) -> _capi.Capsule:
    """Point at an array, which the capsule does not keep alive."""
    serial = _capsule_serials.get(id(array))
    if serial is None:
        serial = _capsule_serials[id(array)] = next(_serials)
        _capsule_arrays[serial] = array
        weakref.finalize(array, _capsule_serials.pop, id(array), None)
    return _capi.make_capsule(address_of(array) or 1, serial)


def _from_capsule(capsule: _capi.Capsule, nbytes: int | None) -> Array:
    serial = _capi.capsule_context(capsule) or 0
    if serial >> 48 == _CAPSULE_TAG >> 48:
        array: Array | None = _capsule_arrays.get(serial)
        if array is None:
            raise InvalidTensorError("its memory has been freed; keep the object that the capsule came from")
        return array
    if b"dltensor" in (dlpack.capsule_name(capsule) or b""):
        return _from_dlpack(SimpleNamespace(__dlpack__=lambda **_: _unused(capsule)))
    if nbytes is None or nbytes < 0:
        raise InvalidTensorError("a capsule from another library needs its size in bytes")
    return at_address(dlpack.capsule_address(capsule), nbytes, True, capsule).view(RawBytes)


def _unused(capsule: _capi.Capsule) -> _capi.Capsule:
    if dlpack.capsule_name(capsule).startswith(b"used_"):
        raise BufferError("the capsule has been consumed already")
    return capsule
