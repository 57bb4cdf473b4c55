"""The caller's side of device memory: a pool of its own, and the export of any other allocation."""

from __future__ import annotations

import os
import weakref
from functools import partial
from typing import Any

import numpy as np

from shm.cuda.driver import (
    CudaError,
    buffer_id,
    checked,
    cupy,
    driver,
    gpu_uuids,
    handle_bytes,
    on_gpu,
    require_gpu,
)
from shm.link import owner
from shm.memory import exports
from shm.memory.pool import Block, Pool
from shm.protocol.handshake import Kind, Notice
from shm.tensors import any_array

ARENA_BYTES = 64 << 20
SPARE_BYTES = 1 << 30
_DRIVER_BLOCK = 2 << 20  # A handle exposes the driver's whole block, so we fill ours.


class DeviceMemory:
    """One allocation, which unlike a part of CuPy's pool can be given whole to another process."""

    def __init__(self, device: int, nbytes: int) -> None:
        self.device, self.nbytes = device, nbytes
        with on_gpu(device):
            try:
                self._memory = cupy.cuda.Memory(nbytes + -nbytes % _DRIVER_BLOCK)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                if "MemoryAllocation" not in str(error):
                    raise CudaError(f"cannot allocate on cuda:{device}: {error}") from None
                raise MemoryError(
                    f"cuda:{device} is out of memory: {nbytes:,} bytes are needed and "
                    f"{cupy.cuda.runtime.memGetInfo()[0]:,} are free; drop results that you no longer need"
                ) from None
            self.address = self._memory.ptr
            self.handle = handle_bytes(checked(driver.cuIpcGetMemHandle(self.address), "share its memory"))
        _allocations.add(self)

    def view(self, block: Block, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> Any:
        memory = cupy.cuda.UnownedMemory(self.address + block.offset, block.nbytes, block, self.device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset))


class _Export:
    def __init__(self, device: int, address: int, nbytes: int, handle: bytes) -> None:
        self.address = address
        self.id = exports.add(self)
        self._notice = Notice(Kind.CUDA, self.id, nbytes, gpu_uuids()[device] + handle)

    def notice(self) -> Notice:
        return self._notice


class _Arena(DeviceMemory):
    def __init__(self, device: int, nbytes: int) -> None:
        super().__init__(device, nbytes)
        self._key = buffer_id(self.address)
        export = _exported[self._key] = _Export(device, self.address, nbytes, self.handle)
        self.id = export.id

    def reserve(self, end: int) -> None:
        """Device memory is all there from the start."""

    def close(self) -> None:
        _withdraw(self._key)


_exported: dict[int | None, _Export] = {}
"""By the driver's buffer id, so that a freed and reused address is never taken for the old memory."""
_pools: dict[int, Pool] = {}
_allocations: weakref.WeakSet[DeviceMemory] = weakref.WeakSet()


def pool(device: int | None) -> Pool:
    gpu_uuids()
    device = cupy.cuda.runtime.getDevice() if device is None else device
    if device not in _pools:
        require_gpu(device)
        _pools.setdefault(device, Pool(partial(_Arena, device), ARENA_BYTES, SPARE_BYTES))
    return _pools[device]


def trim() -> None:
    for each in list(_pools.values()):
        each.trim()
    withdraw_freed()


def as_cupy(value: Any) -> Any:
    gpu_uuids()  # Says what is wrong, if CUDA cannot be used.
    return any_array.as_cupy(value)


def locate(array: Any) -> tuple[int, int] | None:
    """The region and offset of an array that a worker can use where it lies."""
    address = array.data.ptr
    if not (array.size and array.flags.c_contiguous) or (key := buffer_id(address)) is None:
        return None
    export = _exported.get(key) or _export(key, array.data.device_id, address)
    return (export.id, address - export.address) if export else None


def copy_to_pool(array: Any) -> Block:
    block = pool(array.device.id).allocate(array.nbytes)
    with array.device:
        cupy.copyto(block.view(array.shape, array.dtype), array)
    return block


def upload(array: np.ndarray, device: int) -> Any:
    with cupy.cuda.Device(device):
        return cupy.asarray(array, blocking=True)


def finish_queued_work(device: int) -> None:
    with cupy.cuda.Device(device):
        cupy.cuda.get_current_stream().synchronize()


def withdraw_freed() -> None:
    """A worker's mapping keeps memory from returning to the GPU, so tell it of what the caller has freed."""
    for key, export in list(_exported.items()):
        if buffer_id(export.address) != key:
            _withdraw(key)


def _export(key: int, device: int, address: int) -> _Export | None:
    withdraw_freed()
    with on_gpu(device):
        status, start, nbytes = driver.cuMemGetAddressRange(address)
        if not status:
            status, handle = driver.cuIpcGetMemHandle(start)
    if status:  # Managed, stream-ordered and virtual memory have no such handle.
        return None
    export = _Export(device, int(start), nbytes, handle_bytes(handle))
    if _exported.setdefault(key, export) is not export:
        exports.withdraw(export.id)
    return _exported[key]


def _withdraw(key: int | None) -> None:
    if export := _exported.pop(key, None):
        exports.withdraw(export.id)


owner.chores.append(withdraw_freed)
# A child cannot call CUDA, not even to free, so it keeps what it inherits.
_kept_across_fork: list[DeviceMemory] = []
os.register_at_fork(
    before=lambda: _kept_across_fork.extend(_allocations),
    after_in_parent=_kept_across_fork.clear,
    after_in_child=_exported.clear,
)
