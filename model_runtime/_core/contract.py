"""Check a request's memory against the model, before any pointer reaches ONNX Runtime."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from model_runtime._core.arrays import Array, RawBytes, as_array, flat_bytes, is_writable, overlap
from model_runtime._core.cuda import CudaArray
from model_runtime._core.memory import InputMemoryView, OutputMemoryView
from model_runtime._core.tensor_spec import Axes, TensorSpec, fits, is_fixed, substitute
from model_runtime._errors import InvalidTensorError
from shm.caches import keep

_REMEMBERED_SHAPES = 256


@dataclass(frozen=True)
class Room:
    """Bytes for an output whose shape is known only after the run."""

    memory: np.ndarray


Feeds = dict[str, Array]
Targets = dict[str, Array | Room]


def memory_of(target: Array | Room) -> Array:
    return target.memory if isinstance(target, Room) else target


def uses_gpu_memory(feeds: Feeds, targets: Targets) -> bool:
    return any(type(array) is CudaArray for array in (*feeds.values(), *targets.values()))


def snapshot(feeds: Feeds) -> Feeds:
    """Copy the host arrays, so that the caller may change them. GPU arrays are kept as they are."""
    return {name: array.copy() if isinstance(array, np.ndarray) else array for name, array in feeds.items()}


class Contract:
    """The tensors that a caller must and may give.

    Requests tend to repeat their shapes, so each tensor is first compared with shapes that have passed
    before; only a new or odd one takes the full check. With `strict` off, a host array of the wrong
    type or shape is taken as bytes.
    """

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        optional: Sequence[TensorSpec] = (),
        *,
        strict: bool = True,
    ) -> None:
        self.inputs = {spec.name: spec for spec in (*inputs, *optional)}
        self.outputs = {spec.name: spec for spec in outputs}
        self._required = frozenset(spec.name for spec in inputs)
        self._strict = strict
        self._accepted: dict[str, tuple[np.dtype, set[tuple[int, ...]]]] = {
            name: (spec.dtype, set()) for name, spec in self.inputs.items() if not spec.dtype.hasobject
        }
        self._output_dtypes = {spec.name: spec.dtype for spec in outputs}
        self._output_shapes: dict[tuple[object, ...], dict[str, Axes | None]] = {}

    def check(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None) -> tuple[Feeds, Targets]:
        """Return the same memory as arrays of the right type and shape. Any outputs may be left out."""
        if type(inputs) is InputMemoryView:
            inputs = inputs._arrays
        if type(outputs) is OutputMemoryView:
            outputs = outputs._arrays
        feeds: Feeds = {}
        key: tuple[object, ...] = ()
        for name, array in inputs.items():
            accepted = self._accepted.get(name)
            if not (
                accepted
                and type(array) is np.ndarray
                and array.dtype == accepted[0]
                and array.shape in accepted[1]
                and array.flags.c_contiguous
            ):
                array = self.check_input(name, array)
            feeds[name] = array
            key += (name, array.shape)

        shapes = self._output_shapes.get(key)
        if shapes is None:
            shapes = self._learn_output_shapes(key, feeds)
        targets: Targets = {}
        if outputs:
            for name, array in outputs.items():
                if not (
                    type(array) is np.ndarray
                    and array.shape == shapes.get(name)
                    and array.dtype == self._output_dtypes[name]
                    and array.flags.carray
                ):
                    array = self.check_output(name, array, shapes)
                targets[name] = array
            if len(targets) > 1:
                _refuse_shared_memory(targets)
        return feeds, targets

    def check_input(self, name: str, data: Any) -> Array:
        spec = self.inputs.get(name)
        if spec is None:
            required = (spec for spec in self.inputs.values() if spec.name in self._required)
            raise InvalidTensorError(f"'{name}' is not an input to give; expected {_listed(required)}")
        try:
            array = as_array(data)
            if spec.dtype.hasobject and array.dtype.kind == "U" and isinstance(array, np.ndarray):
                array = array.astype(object)
            array = self._conform(array, spec.dtype, spec.shape)
        except InvalidTensorError as error:
            raise InvalidTensorError(f"input {spec} is refused: {error}") from error.__cause__
        if name in self._accepted and len(self._accepted[name][1]) < _REMEMBERED_SHAPES:
            self._accepted[name][1].add(array.shape)
        return array

    def check_output(
        self, name: str, data: Any, shapes: Mapping[str, Axes | None] | None = None
    ) -> Array | Room:
        spec = self.outputs.get(name)
        if spec is None:
            raise InvalidTensorError(f"'{name}' is not an output; expected {_listed(self.outputs.values())}")
        axes = spec.shape if shapes is None else shapes[name]
        try:
            array = as_array(data)
            if not is_writable(array):
                raise InvalidTensorError("it is read-only")
            if not self._is_raw(array, spec.dtype, axes):
                return self._conform(array, spec.dtype, axes)
            assert isinstance(array, np.ndarray)
            if axes is None or not all(map(is_fixed, axes)):
                return Room(flat_bytes(array))
            nbytes = math.prod(map(int, axes)) * spec.dtype.itemsize
            return self._conform(flat_bytes(array)[:nbytes].view(RawBytes), spec.dtype, axes)
        except InvalidTensorError as error:
            wanted = TensorSpec(name, spec.data_type, axes)
            raise InvalidTensorError(f"output {wanted} is refused: {error}") from error.__cause__

    def axis_sizes(self, feeds: Feeds) -> dict[str, int]:
        """The size of each named axis on which the inputs agree."""
        seen: dict[str, set[int]] = {}
        for name, array in feeds.items():
            for axis, size in zip(self.inputs[name].shape or (), array.shape, strict=False):
                if isinstance(axis, str):
                    seen.setdefault(axis, set()).add(size)
        return {axis: sizes.pop() for axis, sizes in seen.items() if len(sizes) == 1}

    def _learn_output_shapes(self, key: tuple[object, ...], feeds: Feeds) -> dict[str, Axes | None]:
        if missing := self._required - feeds.keys():
            raise InvalidTensorError(
                f"missing input {_listed(self.inputs[name] for name in sorted(missing))}"
            )
        sizes = self.axis_sizes(feeds)
        shapes = {name: substitute(spec.shape, sizes) for name, spec in self.outputs.items()}
        return keep(self._output_shapes, key, shapes)

    def _is_raw(self, array: Array, dtype: np.dtype, axes: Axes | None) -> bool:
        if not isinstance(array, np.ndarray) or dtype.hasobject or array.dtype.hasobject:
            return False  # Python objects are pointers, and never to be read or written as bytes.
        if isinstance(array, RawBytes):
            return True
        return not self._strict and not (array.dtype == dtype and fits(axes, array.shape))

    def _conform(self, array: Array, dtype: np.dtype, axes: Axes | None) -> Array:
        if self._is_raw(array, dtype, axes):
            assert isinstance(array, np.ndarray)
            count, rest = divmod(array.nbytes, dtype.itemsize)
            shape = None if rest else _shape_of(count, axes)
            if shape is None:
                raise InvalidTensorError(f"it has {array.nbytes} bytes, {_size_advice(axes, dtype)}")
            return flat_bytes(array).view(dtype).reshape(shape)
        if array.dtype == dtype:
            if fits(axes, array.shape):
                return array
            # Flat memory, or a shape that differs only in axes of size 1, can be read in just one way.
            shape = _shape_of(math.prod(array.shape), axes)
            if shape is not None and (len(array.shape) == 1 or _squeezed(shape) == _squeezed(array.shape)):
                return array.reshape(shape)
        raise InvalidTensorError(f"it is {array.dtype} {list(array.shape)}")


def _shape_of(count: int, axes: Axes | None) -> tuple[int, ...] | None:
    """The only shape with this many elements, if there is just one."""
    if axes is None:
        return None
    free = sum(not is_fixed(axis) for axis in axes)
    fixed = math.prod(int(axis) for axis in axes if is_fixed(axis))
    if free == 0:
        return tuple(map(int, axes)) if count == fixed else None
    # A single element can only be the nominal shape, however many axes vary.
    if fixed == 0 or count % fixed or (free > 1 and count != fixed):
        return None
    return tuple(int(axis) if is_fixed(axis) else count // fixed for axis in axes)


def _size_advice(axes: Axes | None, dtype: np.dtype) -> str:
    free = 2 if axes is None else sum(not is_fixed(axis) for axis in axes)
    if free > 1:
        return "from which its shape cannot be told; pass an array that has a shape"
    unit = math.prod(int(axis) for axis in axes or () if is_fixed(axis)) * dtype.itemsize
    return f"and needs {'a multiple of ' if free else ''}{unit}"


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _refuse_shared_memory(targets: Targets) -> None:
    arrays = zip(targets, map(memory_of, targets.values()), strict=False)
    for (first, one), (second, other) in itertools.combinations(arrays, 2):
        if overlap(one, other):
            raise InvalidTensorError(f"outputs '{first}' and '{second}' overlap; give each its own memory")


def _listed(specs: Iterable[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "none"
