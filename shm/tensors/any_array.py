"""Takes the arrays of any library, and Python's own values, as NumPy's or CuPy's."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shm.tensors import dlpack
from shm.tensors.spec import Tensor


def as_array(value: Any, dtype: DTypeLike = np.uint8, shape: Sequence[int] | None = None) -> Any:
    """The same memory, as a CuPy array if it is on a GPU and as a NumPy array otherwise.

    `dtype` and `shape` are for a `pyxrt.bo`, which has neither.
    """
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "__dlpack_device__"):
        value = value.detach() if getattr(value, "requires_grad", False) else value
        if value.__dlpack_device__()[0] in dlpack.HOST_DEVICES:
            try:
                return dlpack.export(value).on_host()
            except BufferError:
                if not hasattr(value, "__array__"):
                    raise
                return np.asarray(value)  # Some libraries export only what is writable, or has no gaps.
    elif not hasattr(value, "__cuda_array_interface__"):
        if "pyxrt" in sys.modules:
            from shm import xrt

            if xrt.is_bo(value):
                return xrt.as_array(value, dtype, shape)
        return np.asarray(value)
    return as_cupy(value)


def as_cupy(value: Any) -> Any:
    """A CuPy array over the same memory. DLPack makes CuPy's stream wait for the producer's."""
    cupy = import_cupy()
    if isinstance(value, cupy.ndarray):
        return value
    return cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"GPU memory needs CuPy ({error}); install this package's 'cuda' extra") from error
    return cupy


def on_host(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    with array.device:  # so that the copy waits for that GPU's current stream
        return array.get()


def as_type(value: Any, tensor: Tensor) -> np.ndarray:
    """Give host data the declared type. A float may be rounded to a narrower one; no other value changes."""
    if tensor.dtype.hasobject:
        items = np.array(value, object)
        if not all(isinstance(item, str | bytes) for item in items.flat):
            raise TypeError("its items must be text: str or bytes")
        return items
    if tensor.is_text and isinstance(value, str | bytes):
        return np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    if array.dtype == tensor.dtype:
        return array
    if array.dtype == np.dtype("V2") and tensor.dtype.name == "bfloat16":  # As numpy.save writes one.
        return array.view(tensor.dtype)
    if array.dtype.kind not in "biuf":
        raise TypeError("it holds more than real numbers, such as null, text or a number in quotes")
    is_whole = tensor.dtype.kind in "biu"
    if array.dtype.kind == "f" and tensor.dtype.kind in "iu" and isinstance(value, list | tuple):
        return _exact_integers(value, tensor.dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype)
    changed = converted != array if is_whole else np.isfinite(converted) != np.isfinite(array)
    if changed.any():
        raise ValueError(f"{tensor.dtype} cannot hold {array[changed].flat[0]}")
    return converted


def _exact_integers(rows: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """NumPy reads [2**63 + 1, 1] and [2**62 + 1, 1.0] as floats, which would round the large one."""
    numbers, limits = np.array(rows, object), np.iinfo(dtype)
    for number in numbers.flat:
        if not limits.min <= number <= limits.max or number % 1:
            raise ValueError(f"{dtype} cannot hold {number}")
    return numbers.astype(dtype)
