"""The key-value options of a load, a request or a tensor."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from amdinfer_client import _errors
from amdinfer_client._compat.releases import follows_0_4

Scalar = bool | int | float | str
SomeScalar = TypeVar("SomeScalar", bool, int, float, str)


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, bytes):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise _errors.InvalidArgumentError(f"{what} must be UTF-8 text, but is {value[:40]!r}") from error


def _as_scalar(key: str, value: object) -> Scalar:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise _errors.InvalidArgumentError(f"the parameter {key!r} does not fit in 64 bits; use a str")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str | bytes | os.PathLike):
        return as_text(os.fspath(value), f"the parameter {key!r}")
    raise TypeError(f"the parameter {key!r} must be a bool, int, float or str, not {type(value).__name__}")


class RequestParameters:
    """Named bools, ints, floats and strs. As in amdinfer 0.3, the first `put` of a key stands."""

    __slots__ = ("_values",)

    def __init__(self, keys: Iterable[str] = (), values: Iterable[Any] = ()) -> None:
        self._values: dict[str, Scalar] = {}
        keys, values = list(keys), list(values)
        if len(keys) != len(values):
            raise _errors.InvalidArgumentError(f"got {len(keys)} keys but {len(values)} values")
        for key, value in zip(keys, values, strict=True):
            self.put(key, value)

    def put(self, key: str, value: Any) -> None:
        """Store `value` unless `key` has one already; `erase` it first to replace that."""
        key = as_text(key, "a parameter's name")
        self._values.setdefault(key, _as_scalar(key, value))

    def getBool(self, key: str) -> bool:
        return self._get(key, bool)

    def getFloat(self, key: str) -> float:
        return self._get(key, float)

    def getInt(self, key: str) -> int:
        return self._get(key, int)

    def getString(self, key: str) -> str:
        return self._get(key, str)

    def has(self, key: str) -> bool:
        return key in self._values

    def erase(self, key: str) -> None:
        self._values.pop(key, None)

    def empty(self) -> bool:
        return not self._values

    def size(self) -> int:
        return len(self._values)

    __contains__ = has
    __len__ = size

    def __iter__(self) -> Iterator[tuple[str, Scalar]]:
        return iter(sorted(self._values.items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self)})"

    def _get(self, key: str, kind: type[SomeScalar]) -> SomeScalar:
        if key not in self._values:
            raise IndexError(f"there is no parameter {key!r}; there are {sorted(self._values)}")
        value = self._values[key]
        if type(value) is not kind:
            raise _errors.RuntimeError(
                f"the parameter {key!r} is of type {type(value).__name__}, not {kind.__name__}"
            )
        return value


class ParameterMap(RequestParameters):
    """amdinfer 0.4's name for RequestParameters. As in that version, `put` overwrites."""

    __slots__ = ()

    def put(self, key: str, value: Any) -> None:
        key = as_text(key, "a parameter's name")
        self._values[key] = _as_scalar(key, value)


def empty_parameters() -> RequestParameters:
    return ParameterMap() if follows_0_4() else RequestParameters()


LoadParameters = RequestParameters | Mapping[str, Any] | None


def checked_parameters(parameters: RequestParameters | None) -> RequestParameters | None:
    if parameters is not None and not isinstance(parameters, RequestParameters):
        raise TypeError(f"parameters must be a RequestParameters, not {type(parameters).__name__}")
    return parameters


def load_parameters(parameters: LoadParameters) -> dict[str, Scalar]:
    if isinstance(parameters, Mapping):
        return dict(RequestParameters(parameters.keys(), parameters.values()))
    return dict(checked_parameters(parameters) or ())
