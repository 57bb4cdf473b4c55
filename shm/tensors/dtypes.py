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
TRITON_NAMES: dict[np.dtype, str] = {dtype: name for name, dtype in BY_TRITON_NAME.items()}


def supported(dtype: DTypeLike) -> np.dtype:
    """Return `dtype` as a NumPy dtype, or raise TypeError if no transport can carry it."""
    resolved = np.dtype(dtype)
    if resolved not in TRITON_NAMES:
        choices = ", ".join(map(str, TRITON_NAMES))
        raise TypeError(
            f"{resolved} is not a supported tensor type; use one of {choices}. "
            "Text travels as the uint8 bytes of its encoding."
        )
    return resolved
