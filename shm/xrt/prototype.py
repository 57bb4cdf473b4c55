"""A kernel's arguments as a model config states them: `input float32 x[n], output float32 y[n], uint32 n`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shm.tensors import dtypes
from shm.tensors.spec import Tensor

_TYPES = {
    **{dtype.name: dtype for dtype in dtypes.TRITON_NAMES},
    **{name.lower(): dtype for name, dtype in dtypes.BY_TRITON_NAME.items()},
}
_NAME = r"[^\s\[\]]+"
_TENSOR = re.compile(
    rf"(?P<role>input|output|inout)\s+(?P<type>\w+)\s+(?P<name>{_NAME})"
    rf"(?:\s*\[(?P<shape>[^\[\]]*)\](?:\s*->\s*(?P<result>{_NAME}))?)?",
    re.IGNORECASE,
)
_SCALAR = re.compile(r"(?P<type>\w+)\s+(?P<value>\S.*)", re.DOTALL)
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^,;\n])+")
_FORMS = (
    "'input TYPE NAME[SHAPE]', 'output TYPE NAME[SHAPE]', 'inout TYPE NAME[SHAPE] -> NAME' or 'TYPE VALUE'"
)

Size = tuple[int | str, ...]
"""A product of whole numbers and axis names."""


class ShapeError(ValueError):
    """The inputs of a call do not agree with the prototype, or with one another."""


@dataclass(frozen=True)
class TensorArgument:
    """A buffer. It is filled from the input `source`, returned as the output `result`, or both."""

    dtype: np.dtype
    shape: tuple[Size, ...]
    source: str | None
    result: str | None

    def shape_for(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(_evaluate(size, axes) for size in self.shape)


@dataclass(frozen=True)
class ScalarArgument:
    """A constant, a size, or (with a `source`) the one element of an input."""

    dtype: np.dtype
    constant: np.generic | None = None
    size: Size = ()
    source: str | None = None

    def value_for(self, inputs: Mapping[str, np.ndarray], axes: Mapping[str, int]) -> np.generic:
        if self.constant is not None:
            return self.constant
        if self.source is not None:
            return inputs[self.source][0]
        try:
            return _exactly(self.dtype, _evaluate(self.size, axes))
        except ValueError as error:
            raise ShapeError(f"the inputs are too large for the kernel: {error}") from None


class Prototype:
    """Parsed from entries that commas, semicolons or line ends separate. Raises ValueError on bad text."""

    def __init__(self, text: str) -> None:
        entries = [entry.strip() for entry in _ENTRY.findall(re.sub(r"#.*", "", text))]
        self.arguments = tuple(_parse(entry) for entry in entries if entry)
        self.inputs = tuple(_declared(a.source, a) for a in self.arguments if a.source is not None)
        self.outputs = tuple(
            _declared(a.result, a) for a in self.arguments if isinstance(a, TensorArgument) and a.result
        )
        self._check_names()

    def measure(self, inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
        """The size of each named axis. A kernel told a wrong size would read past its buffer."""
        axes: dict[str, int] = {}
        for tensor in self.inputs:
            array = inputs.get(tensor.name)
            if array is None or not tensor.accepts(array.dtype, array.shape):
                given = "missing" if array is None else f"{array.dtype} {list(array.shape)}"
                raise ShapeError(f"'{tensor.name}' is {given}; expected {tensor.dtype} {list(tensor.dims)}")
            for axis, size in zip(tensor.shape, array.shape, strict=True):
                if isinstance(axis, str) and axes.setdefault(axis, size) != size:
                    raise ShapeError(f"axis '{axis}' is {size} in '{tensor.name}' but {axes[axis]} before it")
        return axes

    def _check_names(self) -> None:
        if not self.inputs or not self.outputs:
            raise ValueError("the arguments need at least one input and one output")
        names = [tensor.name for tensor in (*self.inputs, *self.outputs)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the tensor name '{repeated[0]}' is used twice")
        known = {axis for tensor in self.inputs for axis in tensor.shape}
        for argument in self.arguments:
            sizes = argument.shape if isinstance(argument, TensorArgument) else (argument.size,)
            for factor in (factor for size in sizes for factor in size):
                if isinstance(factor, str) and factor not in known:
                    raise ValueError(f"'{factor}' is not an axis of any input")


def _evaluate(size: Size, axes: Mapping[str, int]) -> int:
    return math.prod(axes[factor] if isinstance(factor, str) else factor for factor in size)


def _declared(name: str, argument: TensorArgument | ScalarArgument) -> Tensor:
    if isinstance(argument, ScalarArgument):
        return Tensor(name, argument.dtype, [1])
    return Tensor(name, argument.dtype, [size[0] if len(size) == 1 else -1 for size in argument.shape])


def _parse(entry: str) -> TensorArgument | ScalarArgument:
    try:
        if tensor := _TENSOR.fullmatch(entry):
            return _parse_tensor(tensor)
        scalar = _SCALAR.fullmatch(entry)
        if scalar and scalar["type"].lower() not in ("input", "output", "inout"):
            return _parse_scalar(_parse_type(scalar["type"]), scalar["value"])
        raise ValueError(f"write {_FORMS}")
    except ValueError as error:
        raise ValueError(f"cannot read the argument {entry!r}: {error}") from None


def _parse_tensor(entry: re.Match[str]) -> TensorArgument | ScalarArgument:
    role, name, dtype = entry["role"].lower(), entry["name"], _parse_type(entry["type"])
    if (role == "inout") != (entry["result"] is not None):
        raise ValueError(
            "an inout argument, and no other, names its output: 'inout TYPE NAME[SHAPE] -> NAME'"
        )
    if entry["shape"] is None:
        if role != "input":
            raise ValueError("an output needs a shape, such as [1] or [n]")
        return ScalarArgument(dtype, source=name)
    shape = tuple(_parse_size(axis) for axis in entry["shape"].split(","))
    if role == "output":
        return TensorArgument(dtype, shape, None, name)
    if any(len(size) > 1 for size in shape):
        raise ValueError("an input's axis is one number or one name")
    return TensorArgument(dtype, shape, name, entry["result"])


def _parse_type(name: str) -> np.dtype:
    if name.lower() not in _TYPES:
        raise ValueError(f"{name!r} is not a type; use one of {', '.join(map(str, dtypes.TRITON_NAMES))}")
    return _TYPES[name.lower()]


def _parse_size(text: str) -> Size:
    names, number = [], 1
    for factor in map(str.strip, text.split("*")):
        if factor.isidentifier():
            names.append(factor)
        elif factor.isdecimal() and int(factor) > 0:
            number *= int(factor)
        else:
            raise ValueError(
                f"{text.strip()!r} is not a size; write a number, a name such as n, or a product"
            )
    return (*names, number) if number != 1 or not names else tuple(names)


def _parse_scalar(dtype: np.dtype, text: str) -> ScalarArgument:
    literal = {"true": "1", "false": "0"}.get(text.lower(), text.lower())
    try:
        number = float(literal) if dtype.kind == "f" else int(literal, 16 if "0x" in literal else 10)
    except ValueError:
        if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?f?", literal):
            raise ValueError(f"{text} is not a value of type {dtype}") from None
        return ScalarArgument(dtype, size=_parse_size(text))
    return ScalarArgument(dtype, constant=_exactly(dtype, number))


def _exactly(dtype: np.dtype, number: float) -> np.generic:
    if dtype.kind == "f":
        fits = not float(np.finfo(dtype).max) < abs(number) < math.inf  # NaN and the infinities fit
    elif dtype.kind == "b":
        fits = number in (0, 1)
    else:
        fits = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    if not fits:
        raise ValueError(f"{number} does not fit in {dtype}")
    return dtype.type(number)
