"""Host memory: Triton's system shared memory."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

from shm.memory.named import NamedRegion
from shm.tensors.any_array import on_host
from shm.wrappers.buffer import Buffer


class HostBuffer(Buffer):
    """With `shared=False` it takes no room in /dev/shm, and cannot be registered."""

    device = "cpu"
    transport = "system"

    def __init__(self, nbytes: int, *, shared: bool = True) -> None:
        super().__init__(nbytes)
        self._region = NamedRegion(nbytes) if shared else None
        self.name = self._region.name if self._region else ""
        memory = self._region.memory if self._region else mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        self._bytes = np.frombuffer(memoryview(memory), np.uint8)

    def register(self, client: Any, **options: Any) -> None:
        if self._region is None:
            raise ValueError("this buffer is not shared")
        client.register_system_shared_memory(self.name, self._region.key, self.nbytes, **options)

    def unregister(self, client: Any, **options: Any) -> None:
        if self.name:  # To Triton an empty name means every client's regions.
            client.unregister_system_shared_memory(self.name, **options)

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, self._bytes, offset)

    def _pointer(self, offset: int, nbytes: int) -> Any:
        return self._bytes[offset : offset + nbytes].data

    def _copy(self, target: np.ndarray, source: Any) -> None:
        # NumPy skips the copy when the source is this very view.
        np.copyto(target, on_host(source), casting="unsafe")

    def _release(self) -> None:
        if self._region:
            self._region.close()
        self._region, self._bytes = None, np.empty(0, np.uint8)
