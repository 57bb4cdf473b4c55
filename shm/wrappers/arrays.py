"""Takes the arrays of any library as NumPy's or CuPy's."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from shm import xrt
from shm.tensors.dtypes import BY_TRITON_NAME
from shm.wrappers.inout import TritonInOut

_DLPACK_CUDA = (2, 13)  # device and managed memory


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise RuntimeError(f"GPU memory needs CuPy ({error}); install this package's 'cuda' extra") from error


def array_for(tensor: TritonInOut, data: Any) -> Any:
    """The same memory, as a CuPy array if it is on a GPU and as a NumPy array otherwise."""
    if tensor.datatype == "BYTES":
        return np.asarray(data, dtype=object)
    if isinstance(data, np.ndarray):
        return data
    if xrt.is_bo(data):  # untyped bytes, taken as whole rows
        return xrt.as_array(data, BY_TRITON_NAME.get(tensor.datatype, np.uint8), [-1, *tensor.shape[1:]])
    if hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] in _DLPACK_CUDA:
        cupy = import_cupy()
        return data if isinstance(data, cupy.ndarray) else cupy.from_dlpack(data)
    if hasattr(data, "__cuda_array_interface__"):
        return import_cupy().asarray(data)
    return np.asarray(data)


def on_host(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    with array.device:  # so that the copy waits for that GPU's current stream
        return array.get()
