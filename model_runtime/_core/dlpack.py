"""Read a DLPack export.

`np.from_dlpack` will not do: it refuses GPU memory and bfloat16, and until NumPy 2.2 it makes every
array read-only, so that a torch tensor could not be an output.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from model_runtime._core.capi import capsule_address, capsule_name
from model_runtime._core.tensor_spec import DataType, popefTypeToNumpyDType
from model_runtime._errors import InvalidTensorError

_HOST_DEVICES = (1, 3)  # plain and pinned
_CUDA_DEVICES = (2, 13)  # plain and managed
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_ML_DTYPES = {
    4: DataType.BF16,
    10: DataType.F8E4M3FN,
    11: DataType.F8143,
    12: DataType.F8E5M2,
    13: DataType.F8152,
}
_READ_ONLY, _COPIED = 1, 2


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


def export(producer: Any) -> Export:
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = producer.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise InvalidTensorError(f"it cannot be exported through DLPack: {error}") from error

    if capsule_name(capsule) == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(capsule_address(capsule))
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    else:
        tensor, writable = _Tensor.from_address(capsule_address(capsule)), True
    if tensor.device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise InvalidTensorError(f"it is on DLPack device type {tensor.device_type}; use host or CUDA memory")
    dtype = _dtype(tensor)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    return Export(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        strides=None if strides is None else tuple(stride * dtype.itemsize for stride in strides),
        dtype=dtype,
        gpu=tensor.device_id if tensor.device_type in _CUDA_DEVICES else None,
        writable=writable,
        capsule=capsule,
    )


def _dtype(tensor: _Tensor) -> np.dtype:
    if tensor.lanes == 1 and tensor.code in _ML_DTYPES:
        return popefTypeToNumpyDType(_ML_DTYPES[tensor.code])
    if tensor.lanes == 1 and tensor.code in _KINDS and tensor.bits % 8 == 0:
        return np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    raise InvalidTensorError(f"its DLPack type (code {tensor.code}, {tensor.bits} bits) cannot be used")
