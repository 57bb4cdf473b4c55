"""Arrays that a worker can read and write where they lie, and Morpheus-style wrappers for Triton."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shm.arrays import empty, is_shared, trim

if TYPE_CHECKING:
    from shm.handover.arrays import share
    from shm.wrappers import (
        InputWrapper,
        LossyConversionError,
        PooledModel,
        ResourcePool,
        ShmInputWrapper,
        TritonInOut,
    )

__all__ = [
    "InputWrapper",
    "LossyConversionError",
    "PooledModel",
    "ResourcePool",
    "ShmInputWrapper",
    "TritonInOut",
    "empty",
    "is_shared",
    "share",
    "trim",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("shm.handover.arrays" if name == "share" else "shm.wrappers"), name)
    raise AttributeError(f"module 'shm' has no attribute {name!r}")
