"""Tensor memory, views of it, and the containers that hold them by name."""

from __future__ import annotations

import os
from collections import UserDict
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from model_runtime._core.arrays import Array, ArrayHolder, RawBytes, as_array, is_writable, to_capsule
from model_runtime._core.capi import Capsule
from model_runtime._errors import InvalidTensorError


class _Memory(ArrayHolder):
    _array: Array

    def _held(self) -> Array:
        return self._array

    @property
    def data(self) -> Capsule:
        """A pointer to the memory, good for as long as this object lives."""
        return to_capsule(self._array)

    @property
    def data_size_in_bytes(self) -> int:
        return self._array.nbytes

    def numpy(self) -> np.ndarray:
        """The same memory as an array: typed and shaped if it came from one or from a run, else bytes."""
        return self._on_host()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(data_size_in_bytes={self.data_size_in_bytes})"


class ConstTensorMemoryView(_Memory):
    """Read-only use of a buffer, a DLPack or CUDA array, or a capsule with its size. Nothing is copied."""

    def __init__(self, data: Any, data_size_bytes: int | None = None) -> None:
        array = _wrapped(type(self).__name__, data, data_size_bytes)
        if isinstance(array, np.ndarray):
            array = array.view()
            array.flags.writeable = False
        self._array = array


class TensorMemoryView(_Memory):
    """Writable use of a buffer, a DLPack or CUDA array, or a capsule with its size. Nothing is copied."""

    def __init__(self, data: Any, data_size_bytes: int | None = None) -> None:
        self._array = _wrapped(type(self).__name__, data, data_size_bytes)
        if not is_writable(self._array):
            raise InvalidTensorError("this memory is read-only; an output or TensorMemoryView needs to write")


class TensorMemory(_Memory):
    """Memory that this object owns; new memory holds zeros."""

    def __init__(self, data_size_bytes: int) -> None:
        self._array = np.zeros(data_size_bytes, np.uint8).view(RawBytes)

    @classmethod
    def _owning(cls, array: Array) -> TensorMemory:
        memory = cls.__new__(cls)
        memory._array = array
        return memory

    def getView(self) -> TensorMemoryView:
        """A view that also serves wherever a `ConstTensorMemoryView` is wanted."""
        return TensorMemoryView(self)


def _wrapped(what: str, data: Any, nbytes: int | None) -> Array:
    try:
        return as_array(data, nbytes)
    except InvalidTensorError as error:
        raise InvalidTensorError(f"cannot make a {what} of this: {error}") from error.__cause__


_View = TypeVar("_View", ConstTensorMemoryView, TensorMemoryView)


class Views(MutableMapping[str, _View]):
    """Views by name. Whatever is assigned is wrapped in a view, and kept alive by it."""

    _kind: type[_View]

    def __init__(self, tensors: Any = (), /, **named: Any) -> None:
        self._arrays: dict[str, Array] = {}  # Plain arrays, which a run can take as they are.
        self.update(tensors, **named)

    def __setitem__(self, name: str, data: Any) -> None:
        try:
            self._arrays[name] = self._kind(data)._array
        except InvalidTensorError as error:
            raise InvalidTensorError(f"'{name}': {error}") from error.__cause__

    def __getitem__(self, name: str) -> _View:
        view = self._kind.__new__(self._kind)
        view._array = self._arrays[name]
        return view

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self)})"


class InputMemoryView(Views[ConstTensorMemoryView]):
    """Inputs by name."""

    _kind = ConstTensorMemoryView


class OutputMemoryView(Views[TensorMemoryView]):
    """Memory for outputs, by name."""

    _kind = TensorMemoryView


class OutputMemory(dict[str, TensorMemory]):
    """The outputs of a run, by name."""


class ReplicaIdToOutputMemoryView(UserDict[int, OutputMemoryView]):
    def __setitem__(self, replica_id: int, views: Any) -> None:
        self.data[replica_id] = views if isinstance(views, OutputMemoryView) else OutputMemoryView(views)


class PopefPaths(list[Any]):
    """The files of one model: an ONNX file and, optionally, its external data files."""

    def __init__(self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = ()) -> None:
        super().__init__([paths] if isinstance(paths, str | os.PathLike) else paths)

    # Graphcore's reference names these arguments, and a list's own methods take none by name.

    def append(self, x: Any) -> None:
        super().append(x)

    def count(self, x: Any) -> int:
        return super().count(x)

    def extend(self, L: Iterable[Any]) -> None:
        super().extend(L)

    def insert(self, i: SupportsIndex, x: Any) -> None:
        super().insert(i, x)

    def pop(self, i: SupportsIndex = -1) -> Any:
        return super().pop(i)

    def remove(self, x: Any) -> None:
        super().remove(x)
