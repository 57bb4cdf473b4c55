"""The calls with which users make and recognise shareable arrays."""

from __future__ import annotations

import math
import operator
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shm import limits
from shm.memory import host
from shm.tensors import dtypes


def empty(shape: int | Iterable[int], dtype: DTypeLike = np.float64, device: str = "cpu") -> Any:
    """Like `numpy.empty`, in memory that a worker on this host uses with no copy.

    With `device="cuda:N"` the result is a CuPy array. The memory returns to its pool when the array and all
    views of it are gone.
    """
    axes = tuple(map(operator.index, (shape,) if isinstance(shape, int | np.integer) else shape))
    element = dtypes.supported(dtype)
    nbytes = _checked_size(axes, element)
    if device == "cpu":
        return host.pool.allocate(nbytes).view(axes, element)
    gpu = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if gpu is None:
        raise ValueError(f"unknown device {device!r}; use 'cpu' or 'cuda:N' (FPGA workers take 'cpu' arrays)")
    from shm.cuda import memory

    return memory.pool(int(gpu[1]) if gpu[1] else None).allocate(nbytes).view(axes, element)


def is_shared(array: Any) -> bool:
    """Whether `array` travels to a worker on this host with no copy."""
    if isinstance(array, np.ndarray):
        return host.locate(array) is not None
    if hasattr(array, "__cuda_array_interface__"):
        from shm.cuda import memory

        return memory.locate(memory.as_cupy(array)) is not None
    return False


def trim() -> None:
    """Give the memory that the pools keep warm back to the system."""
    if owner := sys.modules.get("shm.link.owner"):
        owner.sweep()
    if handover := sys.modules.get("shm.handover.arrays"):
        handover.sweep()
    host.pool.trim()
    if cuda := sys.modules.get("shm.cuda.memory"):
        cuda.trim()


def _checked_size(shape: tuple[int, ...], dtype: np.dtype) -> int:
    axes = list(shape)
    if len(axes) > dtypes.MAX_RANK or any(axis < 0 for axis in axes):
        raise ValueError(f"the shape {axes} is not valid: use up to {dtypes.MAX_RANK} axes, none negative")
    nbytes = math.prod(axes) * dtype.itemsize
    if nbytes > limits.MAX_TENSOR_BYTES:
        raise ValueError(f"{dtype} {axes} is {nbytes:,} bytes; the limit is {limits.MAX_TENSOR_BYTES:,}")
    return nbytes
