"""GPU memory: Triton's CUDA shared memory."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shm.tensors.any_array import import_cupy, on_host
from shm.wrappers.buffer import Buffer

# An IPC handle exposes the driver's whole block, so a smaller size would share it with other data.
_DRIVER_BLOCK = 2 << 20


class CudaBuffer(Buffer):
    """`server_index` is the same GPU as Triton counts them, if CUDA_VISIBLE_DEVICES differs there.

    Copies run on CuPy's current stream, behind what is queued on it, and are finished on return.
    """

    transport = "cuda"

    def __init__(self, nbytes: int, index: int = 0, *, server_index: int | None = None) -> None:
        super().__init__(nbytes)
        self._cupy = cupy = import_cupy()
        self.device, self.name = f"cuda:{index}", f"amdinfer-cuda-{secrets.token_hex(16)}"
        self._index = index
        self._server_index = index if server_index is None else server_index
        try:
            with cupy.cuda.Device(index):
                # Not from CuPy's pool: a handle names a whole allocation and cannot carry an offset.
                self._memory = cupy.cuda.Memory(-(-nbytes // _DRIVER_BLOCK) * _DRIVER_BLOCK)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(f"cannot allocate {nbytes:,} bytes on {self.device}: {error}") from error

    def register(self, client: Any, **options: Any) -> None:
        with self._cupy.cuda.Device(self._index):
            handle = self._cupy.cuda.runtime.ipcGetMemHandle(self._memory.ptr)
        client.register_cuda_shared_memory(
            self.name, base64.b64encode(handle), self._server_index, self.nbytes, **options
        )

    def unregister(self, client: Any, **options: Any) -> None:
        client.unregister_cuda_shared_memory(self.name, **options)

    def read(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Any:
        with self._cupy.cuda.Device(self._index):
            copy = super().read(offset, shape, dtype)
        self._finish()  # before the next request can overwrite the source
        return copy

    def flush(self, offset: int, nbytes: int) -> None:
        super().flush(offset, nbytes)
        self._finish()

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        with self._cupy.cuda.Device(self._index):
            return self._cupy.ndarray(shape, dtype, self._pointer(offset, 0))

    def _pointer(self, offset: int, nbytes: int) -> Any:
        return self._cupy.cuda.MemoryPointer(self._memory, offset)

    def _copy(self, target: Any, source: Any) -> None:
        if not target.size:
            return
        with self._cupy.cuda.Device(self._index):
            if isinstance(source, np.ndarray) or source.device.id != self._index:
                target.set(np.asarray(on_host(source), target.dtype, order="C"))
            elif not _same_view(source, target):
                self._cupy.copyto(target, source, casting="unsafe")
        self._finish()

    def _finish(self) -> None:
        with self._cupy.cuda.Device(self._index):
            self._cupy.cuda.get_current_stream().synchronize()

    def _release(self) -> None:
        self._memory = None  # CuPy frees it with the last array over it


def _same_view(source: Any, target: Any) -> bool:
    return source.data.ptr == target.data.ptr and source.dtype == target.dtype and source.flags.c_contiguous
