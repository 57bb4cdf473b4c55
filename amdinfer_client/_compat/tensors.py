"""The tensors of amdinfer's requests and responses."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import shm
from amdinfer_client._compat.datatype import NUMPY_TYPES, DataType, Value, is_bytes, known_value
from amdinfer_client._compat.parameters import (
    RequestParameters,
    as_text,
    checked_parameters,
    empty_parameters,
)
from amdinfer_client._errors import InvalidArgumentError
from shm.tensors.dtypes import resolve

SHAREABLE_BYTES = 64 * 1024
"""From this size up, a copy that must be made anyway goes where a worker can read it in place."""


def snapshot(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A C-contiguous copy of `array` as `dtype`."""
    allocate: Any = shm.empty if array.size * np.dtype(dtype).itemsize >= SHAREABLE_BYTES else np.empty
    copy: np.ndarray = allocate(array.shape, dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy


def stringToArray(data: str | bytes) -> np.ndarray:
    """The UTF-8 bytes of `data`, as a uint8 array."""
    encoded = data.encode(errors="surrogateescape") if isinstance(data, str) else memoryview(data).tobytes()
    return snapshot(np.frombuffer(encoded, np.uint8), np.uint8)


def _held(data: ArrayLike, dtype: np.dtype) -> np.ndarray:
    try:
        # A list goes straight to its type: by way of float64, large 64-bit integers would be rounded.
        array = np.asarray(data, dtype if isinstance(data, list | tuple) else None)
    except (OverflowError, TypeError, ValueError) as error:
        raise TypeError(f"the data cannot be read as {dtype}: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"the data must be real numbers, not {array.dtype}; text goes in setStringData")
    if array.dtype != dtype or not array.flags.c_contiguous:
        return snapshot(array, dtype)
    return array


def _setter(dtype: type | str) -> Callable[[InferenceRequestInput, ArrayLike], None]:
    def set_data(self: InferenceRequestInput, data: ArrayLike) -> None:
        """Hold `data`; a matching array is not copied. Datatype and shape stay as they are."""
        self._data = _held(data, resolve(dtype))

    return set_data


def _getter(dtype: type | str) -> Callable[[InferenceRequestInput], np.ndarray]:
    def get_data(self: InferenceRequestInput) -> np.ndarray:
        """A flat copy of `getSize()` elements. The bytes are read as this type, not converted."""
        return self._read_as(resolve(dtype)).copy()

    return get_data


class Tensor:
    """A name, a shape and a datatype."""

    __slots__ = ("_datatype", "_is_bytes", "_name", "_shape")

    def __init__(self, name: str, shape: Iterable[int], dataType: DataType | Value) -> None:
        self.name = name
        self.shape = shape
        self.datatype = dataType

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = as_text(name, "a tensor's name")

    @property
    def shape(self) -> list[int]:
        """A new list each time: assign to change the shape."""
        return list(self._shape)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        self._shape = self._checked_shape(tuple(map(operator.index, shape)))

    @property
    def datatype(self) -> DataType:
        return DataType("BYTES" if is_bytes(self) else self._datatype)

    @datatype.setter
    def datatype(self, datatype: DataType | Value) -> None:
        self._datatype = known_value(datatype)
        self._is_bytes = is_bytes(datatype)

    def getSize(self) -> int:
        """The number of elements that the shape has room for."""
        return math.prod(self._shape)

    def _checked_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r}, {self.shape}, {self.datatype})"


class InferenceTensor(Tensor):
    """A Tensor with parameters."""

    __slots__ = ("_parameters",)

    def __init__(
        self,
        name: str | Tensor | None = None,
        shape: Iterable[int] | None = None,
        dataType: DataType | Value | None = None,
        *,
        tensor: Tensor | None = None,
    ) -> None:
        if isinstance(like := name if tensor is None else tensor, Tensor):
            name, shape, dataType = like.name, like.shape, like.datatype
        if like is not name and not isinstance(like, Tensor):
            raise TypeError(f"tensor= takes a Tensor, not {type(like).__name__}")
        if name is None or isinstance(name, Tensor) or shape is None or dataType is None:
            raise TypeError("give a Tensor, or a name, a shape and a dataType")
        super().__init__(name, shape, dataType)
        self._parameters: RequestParameters | None = None

    @property
    def parameters(self) -> RequestParameters:
        if self._parameters is None:
            self._parameters = empty_parameters()
        return self._parameters

    @parameters.setter
    def parameters(self, parameters: RequestParameters | None) -> None:
        self._parameters = checked_parameters(parameters)


class InferenceRequestInput(InferenceTensor):
    """A tensor with data: an input of a request, or an output of a response.

    Data, shape and datatype are set apart and in any order; they must agree when the request is sent.
    """

    __slots__ = ("_data",)

    def __init__(
        self,
        data: ArrayLike | str | bytes | Tensor | None = None,
        shape: Iterable[int] = (),
        dataType: DataType | Value = Value.UINT32,
        name: str = "",
        *,
        data_type: DataType | Value | None = None,
        tensor: Tensor | None = None,
    ) -> None:
        if isinstance(data, Tensor):
            tensor, data = data, None
        super().__init__(name, shape, dataType if data_type is None else data_type, tensor=tensor)
        self._data: np.ndarray | None = None
        if isinstance(data, str | bytes):
            self.setStringData(data)
        elif data is not None:
            self._data = _held(data, NUMPY_TYPES[self._datatype])

    setBoolData, getBoolData = _setter(np.bool_), _getter(np.bool_)
    setUint8Data, getUint8Data = _setter(np.uint8), _getter(np.uint8)
    setUint16Data, getUint16Data = _setter(np.uint16), _getter(np.uint16)
    setUint32Data, getUint32Data = _setter(np.uint32), _getter(np.uint32)
    setUint64Data, getUint64Data = _setter(np.uint64), _getter(np.uint64)
    setInt8Data, getInt8Data = _setter(np.int8), _getter(np.int8)
    setInt16Data, getInt16Data = _setter(np.int16), _getter(np.int16)
    setInt32Data, getInt32Data = _setter(np.int32), _getter(np.int32)
    setInt64Data, getInt64Data = _setter(np.int64), _getter(np.int64)
    setFp16Data, getFp16Data = _setter(np.float16), _getter(np.float16)
    setBf16Data, getBf16Data = _setter("bfloat16"), _getter("bfloat16")
    setFp32Data, getFp32Data = _setter(np.float32), _getter(np.float32)
    setFp64Data, getFp64Data = _setter(np.float64), _getter(np.float64)
    getStringData = _getter(np.int8)

    def setStringData(self, data: str | bytes | np.ndarray) -> None:
        """Hold text, as UTF-8, or any bytes. The shape to go with it is `[number of bytes]`."""
        if isinstance(data, np.ndarray) and data.dtype in (np.uint8, np.int8):
            self._data = _held(data, data.dtype).reshape(-1).view(np.uint8)
        elif isinstance(data, str | bytes | bytearray | memoryview):
            self._data = stringToArray(data)
        else:
            raise TypeError(f"setStringData takes str, bytes or a uint8 array, not {type(data).__name__}")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """`numpy.asarray(tensor)` is the data in the tensor's shape and datatype, with no copy."""
        array = self._read_as(NUMPY_TYPES[self._datatype]).reshape(self._shape)
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def _checked_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if any(axis < 0 for axis in shape):
            raise TypeError(f"a tensor with data needs its real sizes, not {list(shape)}")
        return shape

    def _read_as(self, dtype: np.dtype) -> np.ndarray:
        if self._data is None:
            raise InvalidArgumentError(f"{self!r} has no data; call one of its set...Data methods first")
        needed = self.getSize() * dtype.itemsize
        if self._data.nbytes < needed:
            raise InvalidArgumentError(
                f"{self!r} holds {self._data.nbytes} bytes, but that shape of {dtype} takes {needed}"
            )
        return self._data.reshape(-1).view(np.uint8)[:needed].view(dtype)


def copy_of(tensor: InferenceRequestInput) -> InferenceRequestInput:
    """A tensor that shares its data and parameters with `tensor`, but not its later changes."""
    if not isinstance(tensor, InferenceRequestInput):
        raise TypeError(f"expected an InferenceRequestInput, not {type(tensor).__name__}")
    copy = InferenceRequestInput.__new__(InferenceRequestInput)
    copy._name = tensor._name
    copy._shape = tensor._shape
    copy._datatype = tensor._datatype
    copy._is_bytes = is_bytes(tensor)
    copy._parameters = tensor.parameters
    copy._data = tensor._data
    return copy
