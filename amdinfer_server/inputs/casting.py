"""Gives a value the element type that a tensor declares."""

from __future__ import annotations

from typing import Any

import numpy as np

from shm.tensors.spec import Tensor


def as_type(value: Any, tensor: Tensor) -> np.ndarray:
    """A float may be rounded to a narrower one; any other change of a value is refused."""
    if tensor.dtype.hasobject:
        items = np.array(value, object)
        if not all(isinstance(item, str | bytes) for item in items.flat):
            raise TypeError("it must be text")
        return items
    if tensor.is_text and isinstance(value, str | bytes):
        return np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise TypeError("it holds more than real numbers, such as null, text or a number in quotes")
    if array.dtype.kind == "f" and tensor.dtype.kind in "iu" and isinstance(value, list):
        return _exact_integers(value, tensor.dtype)
    if array.dtype == tensor.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype)
    changed = np.isfinite(converted) != np.isfinite(array) if tensor.dtype.kind == "f" else converted != array
    if changed.any():
        raise ValueError(f"{tensor.dtype} cannot hold {array[changed].flat[0]}")
    return converted


def _exact_integers(rows: list[Any], dtype: np.dtype) -> np.ndarray:
    """NumPy reads [2**63 + 1, 1] and [2**62 + 1, 1.0] as floats, which would round the large one."""
    numbers, limits = np.array(rows, object), np.iinfo(dtype)
    for number in numbers.flat:
        if not limits.min <= number <= limits.max or number % 1:
            raise ValueError(f"{dtype} cannot hold {number}")
    return numbers.astype(dtype)
