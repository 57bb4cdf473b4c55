"""Read a DLPack export.

`np.from_dlpack` will not do: it refuses GPU memory and bfloat16, and until NumPy 2.2 it makes every
array read-only, so that a torch tensor could not be an output.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

HOST_DEVICES = (1, 3)  # plain and pinned
CUDA_DEVICES = (2, 13)  # plain and managed
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_ML_DTYPES = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}
_READ_ONLY, _COPIED = 1, 2


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own, as other libraries set argtypes on the shared `ctypes.pythonapi` functions.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


capsule_name = c_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_get_pointer = c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def capsule_address(capsule: Any) -> int:
    return int(_get_pointer(capsule, capsule_name(capsule)))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class Export:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes."""
    dtype: np.dtype
    gpu: int | None
    writable: bool
    capsule: Any
    """Left unconsumed, so that dropping it gives the memory back to its producer."""

    def on_host(self) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        interface = {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",  # The interface has no name for bfloat16 or float8.
            "data": (self.address, not self.writable),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(self.dtype)


def export(producer: Any) -> Export:
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = producer.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise BufferError(f"it cannot be exported through DLPack: {error}") from error

    if capsule_name(capsule) == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(capsule_address(capsule))
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    else:
        tensor, writable = _Tensor.from_address(capsule_address(capsule)), True
    if tensor.device_type not in HOST_DEVICES + CUDA_DEVICES:
        raise BufferError(f"it is on DLPack device type {tensor.device_type}; use host or CUDA memory")
    dtype = _dtype(tensor)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    return Export(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        strides=None if strides is None else tuple(stride * dtype.itemsize for stride in strides),
        dtype=dtype,
        gpu=tensor.device_id if tensor.device_type in CUDA_DEVICES else None,
        writable=writable,
        capsule=capsule,
    )


def _dtype(tensor: _Tensor) -> np.dtype:
    if tensor.lanes == 1 and tensor.code in _ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, _ML_DTYPES[tensor.code]))
    if tensor.lanes == 1 and tensor.code in _KINDS and tensor.bits % 8 == 0:
        return np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    raise BufferError(f"its DLPack type (code {tensor.code}, {tensor.bits} bits) cannot be used")
