"""A worker's side of a caller's device memory and events."""

from __future__ import annotations

import math
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shm.cuda.driver import UUID_BYTES, CudaError, checked, cupy, driver, gpu_uuids, handle_from, on_gpu
from shm.link.attach import Attachment, NoDevice
from shm.protocol.handshake import Kind, Notice, Unreachable

_ALLOW_PEERS = 1


class _Opened:
    """Closes an IPC handle once nothing refers to it."""

    def __init__(self, index: int, value: Any, close: Callable[[Any], object]) -> None:
        self.value = value
        weakref.finalize(self, _close, index, close, value).atexit = False


def _close(index: int, close: Callable[[Any], object], value: Any) -> None:
    with on_gpu(index):
        close(value)


class DeviceRegion(Attachment):
    on_device = True

    def __init__(self, index: int, handle: bytes, nbytes: int) -> None:
        super().__init__()
        memory = driver.cuIpcOpenMemHandle(handle_from(handle, driver.CUipcMemHandle), _ALLOW_PEERS)
        opened = _Opened(index, checked(memory, "open the caller's memory"), driver.cuIpcCloseMemHandle)
        self.device, self.address = f"cuda:{index}", int(opened.value)
        start, size = checked(driver.cuMemGetAddressRange(self.address), "measure the caller's memory")
        self.nbytes = min(nbytes, int(start) + size - self.address)
        self._memory = cupy.cuda.UnownedMemory(self.address, self.nbytes, opened, index)

    def view(self, shape: tuple[int, ...], dtype: np.dtype, offset: int, writable: bool) -> Any:
        if offset + math.prod(shape) * dtype.itemsize > self.nbytes:
            raise ValueError("it ends past the allocation")
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(self._memory, offset))


class DeviceEvent(Attachment):
    def __init__(self, index: int, handle: bytes) -> None:
        super().__init__()
        event = driver.cuIpcOpenEventHandle(handle_from(handle, driver.CUipcEventHandle))
        self._opened = _Opened(index, checked(event, "open the caller's event"), driver.cuEventDestroy)

    def hold_back(self, stream: int) -> None:
        cupy.cuda.runtime.streamWaitEvent(stream, int(self._opened.value))


def attach(notice: Notice) -> Attachment:
    name, handle = notice.detail[:UUID_BYTES], notice.detail[UUID_BYTES:]
    if name not in gpu_uuids():
        raise NoDevice(
            f"the server cannot see GPU-{uuid.UUID(bytes=name)}, which holds the input; "
            "add it to the server's CUDA_VISIBLE_DEVICES, or send the input from another GPU or the host"
        )
    index = gpu_uuids().index(name)
    try:
        with on_gpu(index):
            return (
                DeviceRegion(index, handle, notice.nbytes)
                if notice.kind == Kind.CUDA
                else DeviceEvent(index, handle)
            )
    except (CudaError, MemoryError) as error:
        raise Unreachable(
            f"{error}. Containers must share their IPC and PID namespaces for GPU memory"
        ) from None
