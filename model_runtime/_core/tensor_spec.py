"""Element types, and tensors as a model declares them."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Axes = tuple[int | str, ...]


class DataType(enum.Enum):
    """PopEF's names for element types. Each value is ONNX's code for the type."""

    F32 = 1
    U8 = 2
    S8 = 3
    U16 = 4
    S16 = 5
    S32 = 6
    S64 = 7
    STRING = 8
    BOOL = 9
    F16 = 10
    F64 = 11
    U32 = 12
    U64 = 13
    BF16 = 16
    F8143 = 18
    F8152 = 20
    F8E4M3FN = 17
    F8E5M2 = 19


_NUMPY_NAMES = {
    DataType.F32: "float32",
    DataType.U8: "uint8",
    DataType.S8: "int8",
    DataType.U16: "uint16",
    DataType.S16: "int16",
    DataType.S32: "int32",
    DataType.S64: "int64",
    DataType.STRING: "object",
    DataType.BOOL: "bool",
    DataType.F16: "float16",
    DataType.F64: "float64",
    DataType.U32: "uint32",
    DataType.U64: "uint64",
}
_ML_DTYPES_NAMES = {
    DataType.BF16: "bfloat16",
    DataType.F8143: "float8_e4m3fnuz",
    DataType.F8152: "float8_e5m2fnuz",
    DataType.F8E4M3FN: "float8_e4m3fn",
    DataType.F8E5M2: "float8_e5m2",
}


def popefTypeToNumpyDType(data_type: DataType) -> np.dtype:
    """Return the dtype of arrays of this type. Those that NumPy lacks come from `ml_dtypes`."""
    if data_type in _NUMPY_NAMES:
        return np.dtype(_NUMPY_NAMES[data_type])
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _ML_DTYPES_NAMES[data_type]))


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as the ONNX file declares it.

    An axis is a size, a name or -1 (any size). `shape` is None when even the rank is unknown.
    """

    name: str
    data_type: DataType
    shape: Axes | None

    @property
    def dtype(self) -> np.dtype:
        return popefTypeToNumpyDType(self.data_type)

    def __str__(self) -> str:
        return f"'{self.name}' {self.dtype} {'of any shape' if self.shape is None else list(self.shape)}"


def is_native(spec: TensorSpec) -> bool:
    """Whether ONNX Runtime converts this type to and from NumPy by itself."""
    return spec.data_type in _NUMPY_NAMES


def is_fixed(axis: int | str) -> bool:
    return isinstance(axis, int) and axis >= 0


def fits(axes: Axes | None, shape: Sequence[int]) -> bool:
    if axes is None:
        return True
    return len(axes) == len(shape) and all(
        axis == size or not is_fixed(axis) for axis, size in zip(axes, shape, strict=True)
    )


def substitute(axes: Axes | None, sizes: Mapping[str, int]) -> Axes | None:
    """Replace the named axes whose sizes are known."""
    if axes is None:
        return None
    return tuple(sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in axes)


def nominal_shape(axes: Axes | None) -> list[int]:
    """The shape to show a program that expects fixed shapes: an axis that varies counts as 1."""
    return [int(axis) if is_fixed(axis) else 1 for axis in axes or ()]
