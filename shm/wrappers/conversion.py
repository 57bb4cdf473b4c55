"""Decides which changes of type lose nothing."""

from __future__ import annotations

import logging
from functools import lru_cache
from typing import Any

import numpy as np

_LARGEST_EXACT_IN_FLOAT64 = 1 << 53


class LossyConversionError(RuntimeError):
    """An input's type would have to change in a way that can lose data, and that was not forced."""


def check_conversion(model: str, name: str, array: Any, wanted: np.dtype, forced: bool) -> None:
    if array.dtype == wanted:
        return
    if array.dtype.kind not in "biuf":
        raise TypeError(f"input '{name}' of '{model}' is {array.dtype}, which cannot become {wanted}")
    if forced:
        return
    if not _is_lossless(array, wanted):
        raise LossyConversionError(
            f"input '{name}' of '{model}' is {array.dtype}, and converting it to {wanted} can lose data; "
            f"send {wanted}, or set force_convert_inputs"
        )
    _log_once(model, name, array.dtype, wanted)


def _is_lossless(array: Any, wanted: np.dtype) -> bool:
    if not np.can_cast(array.dtype, wanted, "safe"):
        return False
    # NumPy calls 64-bit integers safe in a float64, which holds only 53 bits of them.
    if wanted.kind == "f" and array.dtype.kind in "iu" and array.dtype.itemsize == 8 and array.size:
        return max(int(array.max()), -int(array.min())) <= _LARGEST_EXACT_IN_FLOAT64
    return True


@lru_cache(maxsize=1024)
def _log_once(model: str, name: str, given: np.dtype, wanted: np.dtype) -> None:
    logging.getLogger("shm").info("converting input '%s' of '%s' from %s to %s", name, model, given, wanted)
