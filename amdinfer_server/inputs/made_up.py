"""Inputs for when only their shapes matter."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import psutil

from amdinfer_server.errors import InvalidRequest
from shm.tensors.spec import Tensor


def made_up(tensor: Tensor, shape: Sequence[int]) -> np.ndarray:
    """Floats from 0 to 1; otherwise ones, which are valid as an index, a mask and a divisor."""
    check_room(math.prod(shape) * max(tensor.dtype.itemsize, 4), f"'{tensor.name}' of shape {list(shape)}")
    if tensor.dtype.hasobject:
        return np.full(shape, b"text", object)
    if tensor.dtype.kind in "fV":
        return np.asarray(np.random.default_rng(0).random(shape, np.float32), tensor.dtype)
    return np.ones(shape, tensor.dtype)


def check_room(nbytes: int, what: str) -> None:
    """Half of what is free, since the tensor is copied once on its way."""
    if nbytes > (room := psutil.virtual_memory().available // 2):
        raise InvalidRequest(f"{what} takes {nbytes:,} bytes, and there is memory for {room:,}; send less")
