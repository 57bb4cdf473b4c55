"""The one interface to memory that a client shares with Triton, whichever device computes on it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shm.limits import MAX_TENSOR_BYTES
from shm.tensors import dtypes


class Buffer(ABC):
    """A block of bytes, for one thread at a time. Closing twice is harmless, and arrays outlive it.

    Arrays are CuPy's for CUDA memory and NumPy's otherwise.
    """

    device: str
    """ "cpu", "cuda:N" or "xrt:N"."""
    name: str
    """What Triton knows it by. No two buffers, in any process, have the same."""
    transport: str
    """Which of Triton's two kinds of shared memory this is: "system" or "cuda"."""

    def __init__(self, nbytes: int) -> None:
        if not 0 < nbytes <= MAX_TENSOR_BYTES:
            raise ValueError(f"a buffer holds from 1 to {MAX_TENSOR_BYTES:,} bytes, not {nbytes:,}")
        self.nbytes = nbytes
        self.closed = False

    def view(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Any:
        """An array over the bytes that Triton reads and writes."""
        element = dtypes.supported(dtype)
        if min(shape, default=0) < 0 or offset % element.itemsize:
            raise ValueError(f"no {element} array of shape {list(shape)} can start at offset {offset}")
        self._check_range(offset, math.prod(shape) * element.itemsize)
        return self._view(offset, tuple(shape), element)

    def pointer(self, offset: int, nbytes: int) -> Any:
        """What the device's own code takes: a memoryview, a `cupy.cuda.MemoryPointer` or an XRT buffer."""
        self._check_range(offset, nbytes)
        return self._pointer(offset, nbytes)

    def write(self, offset: int, array: Any, dtype: DTypeLike | None = None) -> None:
        """Store a NumPy or CuPy array in C order, cast to `dtype`. Triton and the device see it on return."""
        target = self.view(offset, array.shape, array.dtype if dtype is None else dtype)
        self._copy(target, array)
        self.refresh(offset, target.nbytes)

    def read(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Any:
        """A finished copy of `view`."""
        return self.view(offset, shape, dtype).copy()

    def flush(self, offset: int, nbytes: int) -> None:
        """Make what the device wrote through `pointer` visible to Triton."""
        self._check_range(offset, nbytes)

    def refresh(self, offset: int, nbytes: int) -> None:
        """Make what was written through `view`, or by Triton, visible to the device."""
        self._check_range(offset, nbytes)

    @abstractmethod
    def register(self, client: Any, **options: Any) -> None:
        """Tell the server behind a tritonclient about this buffer."""

    @abstractmethod
    def unregister(self, client: Any, **options: Any) -> None: ...

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._release()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Any: ...

    @abstractmethod
    def _pointer(self, offset: int, nbytes: int) -> Any: ...

    @abstractmethod
    def _copy(self, target: Any, source: Any) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    def _check_range(self, offset: int, nbytes: int) -> None:
        if self.closed:
            raise ValueError("the buffer is closed")
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise ValueError(f"{nbytes} bytes at offset {offset} do not fit in a buffer of {self.nbytes}")
