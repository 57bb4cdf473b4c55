"""Arrays on a GPU, and the few calls to the CUDA driver that ONNX Runtime does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from model_runtime._errors import DeviceFaultError


@dataclass(frozen=True)
class CudaArray:
    """Contiguous GPU memory that `owner` keeps alive. `cupy.asarray` and `torch.as_tensor` wrap it."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device_id: int | None
    writable: bool
    owner: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshape(self, shape: tuple[int, ...]) -> CudaArray:
        return replace(self, shape=shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, not self.writable)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": None, "version": 3}


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(function: str, *arguments: object) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status:
        raise DeviceFaultError(f"{function} failed with CUDA error {status}")


def _handle(device_id: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(device), device_id)
    return device


@functools.cache
def gpu_uuids() -> tuple[str, ...]:
    """Name each visible GPU in a way that does not depend on CUDA_VISIBLE_DEVICES."""
    if _driver() is None:
        return ()
    count, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    _call("cuDeviceGetCount", ctypes.byref(count))
    uuids = []
    for device_id in range(count.value):
        _call("cuDeviceGetUuid_v2", uuid, _handle(device_id))
        uuids.append(uuid.raw.hex())
    return tuple(uuids)


def copy(target: int, source: int, nbytes: int, device_id: int) -> None:
    """Copy between any two addresses, on the host or the GPU, and wait for the end."""
    with _on_gpu(device_id):
        _call("cuMemcpy", ctypes.c_uint64(target), ctypes.c_uint64(source), ctypes.c_size_t(nbytes))
        _call("cuCtxSynchronize")


def finish_queued_work(device_id: int) -> None:
    """Wait for what this process has queued on a GPU, on every stream."""
    with _on_gpu(device_id):
        _call("cuCtxSynchronize")


@functools.cache
def following_stream(device_id: int) -> int:
    """A stream whose work starts only after all that was queued earlier on the default stream."""
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    # Never released, as the stream would go with its context.
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _handle(device_id))
    with _on_gpu(device_id):
        _call("cuStreamCreate", ctypes.byref(stream), 0)  # That is, not CU_STREAM_NON_BLOCKING.
    return stream.value or 0


def finish_stream(stream: int, device_id: int) -> None:
    with _on_gpu(device_id):
        _call("cuStreamSynchronize", ctypes.c_void_p(stream))


@contextlib.contextmanager
def _on_gpu(device_id: int) -> Iterator[None]:
    device, context = _handle(device_id), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", device)
