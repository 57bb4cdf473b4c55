"""Between a worker's arrays and what a PyTorch model takes and gives."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from amdinfer_worker import WorkerError
from shm.tensors.any_array import as_array


def to_torch(array: Any, place: str, *, copy: bool) -> Any:
    """A tensor over the same memory if it can be. Text becomes a flat list, as on Triton."""
    torch = sys.modules["torch"]
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array).to(place, copy=copy)
    if array.dtype.hasobject:
        return array.ravel().tolist()
    is_bfloat16 = array.dtype.kind == "V"
    array = array.view(np.int16) if is_bfloat16 else array
    tensor = torch.from_numpy(array if array.flags.writeable else np.asarray(_Unlocked(array)))
    return (tensor.view(torch.bfloat16) if is_bfloat16 else tensor).to(place, copy=copy)


def from_torch(value: Any, device: str) -> Any:
    torch = sys.modules["torch"]
    if is_text(value):
        return np.array([text.encode() for text in value], object)
    if not isinstance(value, torch.Tensor):
        raise WorkerError("the model must return a tensor, or a tuple, list or dict of tensors")
    tensor = value.detach().to(device)
    return tensor.numpy() if device == "cpu" and tensor.dtype != torch.bfloat16 else as_array(tensor)


def is_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


class _Unlocked:
    """Presents a read-only array as writable: torch has no read-only tensors, and warns of such arrays."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
