"""Declared tensors, and the check of real arrays against them that both ends of a request make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from shm.tensors import dtypes


@dataclass(frozen=True, init=False)
class Tensor:
    """One input or output of a model.

    `shape` is the whole shape, batch axis included. An axis is a size, -1 for any size, or a name.
    An output axis that shares its name with an input axis has that axis's size, which lets the
    output be allocated in the caller's memory before the model runs.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...]
    optional: bool

    def __init__(
        self, name: str, dtype: DTypeLike, shape: Sequence[int | str], *, optional: bool = False
    ) -> None:
        if len(shape) > dtypes.MAX_RANK:
            raise ValueError(f"tensor '{name}' has {len(shape)} axes; the limit is {dtypes.MAX_RANK}")
        if any(not isinstance(axis, str) and axis < -1 for axis in shape):
            raise ValueError(f"tensor '{name}' has shape {list(shape)}; an axis is a size, -1 or a name")
        axes = tuple(axis if isinstance(axis, str) else int(axis) for axis in shape)
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "dtype", _resolved(dtype))
        object.__setattr__(self, "shape", axes)
        object.__setattr__(self, "optional", optional)

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape with -1 for every axis that varies."""
        return tuple(-1 if isinstance(axis, str) else axis for axis in self.shape)

    @property
    def is_text(self) -> bool:
        """Text is a flat uint8 tensor named `text` or `*_text`: Triton's config has no room for a flag."""
        named_as_text = self.name == "text" or self.name.endswith("_text")
        return named_as_text and self.dtype == np.uint8 and self.dims == (-1,)

    def accepts(self, dtype: np.dtype, shape: Sequence[int]) -> bool:
        return (
            dtype == self.dtype
            and len(shape) == len(self.shape)
            and all(wanted in (-1, size) for wanted, size in zip(self.dims, shape, strict=True))
        )

    def __str__(self) -> str:
        return f"'{self.name}' {self.dtype} {list(self.dims)}"


def _resolved(dtype: DTypeLike) -> np.dtype:
    """`str` and `bytes` stand for BYTES, as `object` does."""
    resolved = dtypes.resolve(dtype)
    return dtypes.BYTES if resolved.kind in "SU" else resolved


def describe(tensors: Sequence[Tensor]) -> str:
    return ", ".join(map(str, tensors)) or "none"


def mismatch(declared: Sequence[Tensor], name: str, dtype: np.dtype, shape: Sequence[int]) -> str | None:
    """Say what is wrong with a tensor and what was expected, or return None if it is as declared."""
    for tensor in declared:
        if tensor.name == name:
            if tensor.accepts(dtype, shape):
                return None
            return f"'{name}' is {dtype} {list(shape)}; expected {tensor.dtype} {list(tensor.dims)}"
    return f"'{name}' is unknown; expected {describe(declared)}"
