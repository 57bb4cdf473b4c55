"""How a `ModelRunner` describes its tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from model_runtime._core.tensor_spec import Axes, DataType, TensorSpec, popefTypeToNumpyDType
from model_runtime.popef import TensorInfo


class DataDesc:
    """A tensor of the model. In `shape`, an axis that varies counts as 1; `declared_shape` names it."""

    def __init__(
        self,
        name: str,
        size_in_bytes: int,
        shape: Sequence[int],
        data_type: DataType,
        popef_contains_tensor_data: bool = False,
    ) -> None:
        self.name = name
        self.size_in_bytes = size_in_bytes
        self._shape = tuple(shape)
        self.declared_shape: Axes | None = self._shape
        self.data_type = data_type
        self.popef_contains_tensor_data = popef_contains_tensor_data

    @property
    def shape(self) -> list[int]:
        """A new list each time, which the caller may edit."""
        return list(self._shape)

    def numpy_data_type(self) -> np.dtype:
        return popefTypeToNumpyDType(self.data_type)

    def __repr__(self) -> str:
        return (
            f"DataDesc(name={self.name!r}, size_in_bytes={self.size_in_bytes}, shape={self.shape}, "
            f"data_type={self.data_type}, popef_contains_tensor_data={self.popef_contains_tensor_data})"
        )


def describe(spec: TensorSpec, *, stored: bool = False) -> DataDesc:
    info = TensorInfo(spec)
    description = DataDesc(spec.name, info.sizeInBytes(), info.shape(), spec.data_type, stored)
    description.declared_shape = spec.shape
    return description
