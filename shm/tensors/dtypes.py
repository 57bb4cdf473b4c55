"""The tensor element types that every transport carries, and their Triton names."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

MAX_RANK = 16

BY_TRITON_NAME: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
}
"""Those that NumPy has itself. BF16 needs `ml_dtypes`, and BYTES is an array of objects."""
TRITON_NAMES: dict[np.dtype, str] = {dtype: name for name, dtype in BY_TRITON_NAME.items()}
BYTES = np.dtype(object)


def from_name(name: str) -> np.dtype:
    """The type for any of Triton's names. Raises KeyError."""
    if name == "BF16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return BYTES if name == "BYTES" else BY_TRITON_NAME[name]


def name_of(dtype: np.dtype) -> str:
    """Triton's name for a type, or "" if it has none."""
    return TRITON_NAMES.get(dtype) or {"bfloat16": "BF16", "object": "BYTES"}.get(dtype.name, "")


def resolve(dtype: DTypeLike) -> np.dtype:
    return from_name("BF16") if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)


def supported(dtype: DTypeLike) -> np.dtype:
    """Return `dtype` as a NumPy dtype, or raise TypeError if it cannot lie in shared memory."""
    resolved = resolve(dtype)
    if name_of(resolved) in ("", "BYTES"):
        choices = ", ".join(map(str, TRITON_NAMES))
        raise TypeError(
            f"{resolved} is not a supported tensor type; use one of {choices}, bfloat16. "
            "Text is a list or an ordinary array of objects, or the uint8 bytes of its encoding."
        )
    return resolved
