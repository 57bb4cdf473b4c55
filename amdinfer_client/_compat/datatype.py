"""amdinfer's names for element types, and the NumPy type that holds each."""

from __future__ import annotations

import builtins
import enum
from typing import ClassVar

import numpy as np

from amdinfer_client._errors import InvalidArgumentError
from shm.tensors.dtypes import BY_TRITON_NAME, from_name, name_of


class Value(enum.IntEnum):
    """The number behind a DataType."""

    BOOL = 0
    UINT8 = 1
    UINT16 = 2
    UINT32 = 3
    UINT64 = 4
    INT8 = 5
    INT16 = 6
    INT32 = 7
    INT64 = 8
    FP16 = 9
    FP32 = 10
    FP64 = 11
    STRING = 12
    BF16 = 13
    FLOAT16 = FP16
    FLOAT32 = FP32
    FLOAT64 = FP64
    BYTES = STRING

    def __str__(self) -> str:
        return f"Value.{self.name}"


Value.__qualname__ = "DataType.Value"

_NAMES = {value: value.name for value in Value}
_BY_NAME = {spelling: value for value in Value for spelling in (value.name, value.name.capitalize())}
_BYTES_NAMES = ("BYTES", "Bytes")
_BY_NAME.update(dict.fromkeys(_BYTES_NAMES, Value.STRING))
_STRING_SIZE = 8  # amdinfer 0.3 reports the size of a pointer


class DataType:
    """The element type of a tensor. `DataType()` is "unknown".

    0.3's STRING and 0.4's BYTES are equal, but each has the name and the size that its release gives it.
    """

    __slots__ = ("_is_bytes", "_value")

    Value = Value
    BOOL: ClassVar[DataType]
    UINT8: ClassVar[DataType]
    UINT16: ClassVar[DataType]
    UINT32: ClassVar[DataType]
    UINT64: ClassVar[DataType]
    INT8: ClassVar[DataType]
    INT16: ClassVar[DataType]
    INT32: ClassVar[DataType]
    INT64: ClassVar[DataType]
    FP16: ClassVar[DataType]
    FP32: ClassVar[DataType]
    FP64: ClassVar[DataType]
    STRING: ClassVar[DataType]
    BF16: ClassVar[DataType]
    FLOAT16: ClassVar[DataType]
    FLOAT32: ClassVar[DataType]
    FLOAT64: ClassVar[DataType]
    BYTES: ClassVar[DataType]

    def __init__(self, value: builtins.str | _Value | None = None, /) -> None:
        self._is_bytes = isinstance(value, str) and value in _BYTES_NAMES
        if isinstance(value, str):
            if value not in _BY_NAME:
                raise InvalidArgumentError(
                    f"{value!r} is no datatype; use one of {', '.join(_NAMES.values())}"
                )
            value = _BY_NAME[value]
        elif value is not None and not isinstance(value, Value):
            raise TypeError(f"DataType takes a name or a DataType.Value, not {type(value).__name__}")
        self._value: _Value | None = value

    def size(self) -> int:
        """Bytes for each element."""
        value = known_value(self)
        return _STRING_SIZE if value is Value.STRING and not is_bytes(self) else NUMPY_TYPES[value].itemsize

    def str(self) -> builtins.str:
        return "BYTES" if is_bytes(self) else _NAMES[known_value(self)]

    def __str__(self) -> builtins.str:
        return self.str()

    def __repr__(self) -> builtins.str:
        return "DataType()" if self._value is None else f"DataType({self})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DataType):
            return self._value is other._value
        return self._value is other if isinstance(other, Value) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value)


_Value = Value

for _name, _member in Value.__members__.items():
    setattr(DataType, _name, DataType(_member))
DataType.BYTES = DataType("BYTES")


class _NumpyTypes(dict[Value, np.dtype]):
    """BF16, which amdinfer lacks, is looked up on use, since it needs another library."""

    def __missing__(self, value: Value) -> np.dtype:
        return from_name(value.name)


class _Values(dict[np.dtype, Value]):
    def __missing__(self, dtype: np.dtype) -> Value:
        return Value[name_of(dtype)]


NUMPY_TYPES = _NumpyTypes({Value[name]: dtype for name, dtype in BY_TRITON_NAME.items()})
VALUES = _Values({dtype: value for value, dtype in NUMPY_TYPES.items()})
NUMPY_TYPES[Value.STRING] = np.dtype(np.uint8)


def is_bytes(typed: object) -> bool:
    """Whether a DataType or a tensor has 0.4's name for text. One pickled by 0.1.0 does not say."""
    return getattr(typed, "_is_bytes", False)


def known_value(datatype: DataType | Value) -> Value:
    if isinstance(datatype, Value):
        return datatype
    if not isinstance(datatype, DataType):
        raise TypeError(f"a datatype is a DataType, such as DataType.FP32, not {type(datatype).__name__}")
    if datatype._value is None:
        raise InvalidArgumentError("DataType() is unknown; use a member, such as DataType.FP32")
    return datatype._value
