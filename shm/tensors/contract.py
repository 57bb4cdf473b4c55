"""What a model's declaration implies for one request: whether it fits, and which outputs it will have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shm import limits
from shm.caches import keep
from shm.tensors.spec import Tensor, describe, mismatch

Given = tuple[str, np.dtype, tuple[int, ...]]
_BATCH = "first (batch)"


class Mismatch(ValueError):
    """The tensors of a request are not the declared ones."""


class KnownOutput(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, slots=True)
class Plan:
    rows: int | None
    """None if the model does not batch."""
    input_bytes: int
    output_bytes: int
    """Of those that are `known`."""
    reshapes: dict[str, tuple[int, ...]]
    """Triton's config has no scalars, so () and (1,) stand for each other."""
    outputs: dict[str, Tensor]
    """With the sizes that the inputs settle filled in."""
    known: tuple[KnownOutput, ...]
    """The required outputs whose whole shape is settled."""
    row_shapes: frozenset[tuple[str, tuple[int, ...]]]
    """The inputs without their first axis. Only requests that agree on these can be merged."""
    gives_strings: bool
    exact_output_shapes: bool


@dataclass(frozen=True)
class Contract:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    max_batch_size: int = 0
    usual_rows: int = field(default=0, kw_only=True)
    """If set, the most rows to merge, though one request may have more."""
    exact_output_shapes: bool = field(default=True, kw_only=True)
    _plans: dict[tuple[Given, ...], Plan] = field(default_factory=dict, init=False, repr=False, compare=False)

    def plan_for(self, arrays: Mapping[str, Any]) -> Plan:
        """`plan`, remembered for arrays like these."""
        given = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
        return self._plans.get(given) or keep(self._plans, given, self.plan(given))

    def plan(self, given: Iterable[Given]) -> Plan:
        """Raises Mismatch, with what was expected."""
        declared = {tensor.name: tensor for tensor in self.inputs}
        sizes: dict[str, int] = {}
        reshapes, row_shapes, input_bytes, missing = {}, [], 0, dict(declared)
        for name, dtype, shape in given:
            tensor = missing.pop(name, None)
            if tensor and {shape, tensor.dims} == {(), (1,)}:
                shape = reshapes[name] = tensor.dims
            if tensor is None or not tensor.accepts(dtype, shape):
                raise Mismatch(f"input {mismatch(self.inputs, name, dtype, shape)}")
            row_shapes.append((name, shape[1:]))
            input_bytes += (nbytes := math.prod(shape) * dtype.itemsize)
            if nbytes > limits.MAX_TENSOR_BYTES:
                raise Mismatch(
                    f"input '{name}' is {nbytes:,} bytes; the limit is {limits.MAX_TENSOR_BYTES:,}"
                )
            for axis, size in zip(self._axes(tensor), shape, strict=True):
                if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                    raise Mismatch(f"input '{name}' has {size} along its {axis} axis; expected {sizes[axis]}")
            if self.max_batch_size and isinstance(tensor.shape[0], str):
                sizes[tensor.shape[0]] = shape[0]
        if required := [tensor for tensor in missing.values() if not tensor.optional]:
            raise Mismatch(f"the request lacks {describe(required)}")
        rows = sizes.get(_BATCH, 0) if self.max_batch_size else None
        if rows and rows > self.max_batch_size:
            raise Mismatch(
                f"the request has {rows} rows and the model takes {self.max_batch_size}; "
                "split it, as InferenceStage does, or raise max_batch_size"
            )
        outputs = {tensor.name: self._settled(tensor, sizes) for tensor in self.outputs}
        known = tuple(
            KnownOutput(
                tensor.name, tensor.dtype, tensor.dims, math.prod(tensor.dims) * tensor.dtype.itemsize
            )
            for tensor in outputs.values()
            if not tensor.optional and -1 not in tensor.dims
        )
        if any(output.nbytes > limits.MAX_TENSOR_BYTES for output in known):
            raise Mismatch(f"an output would pass the limit of {limits.MAX_TENSOR_BYTES:,} bytes; send less")
        output_bytes = sum(output.nbytes for output in known)
        gives_strings = any(tensor.dtype.hasobject for tensor in self.outputs)
        return Plan(
            rows,
            input_bytes,
            output_bytes,
            reshapes,
            outputs,
            known,
            frozenset(row_shapes),
            gives_strings,
            self.exact_output_shapes,
        )

    def to_json(self) -> dict[str, Any]:
        def listed(tensors: Sequence[Tensor]) -> list[Any]:
            return [[tensor.name, tensor.dtype.name, tensor.shape, tensor.optional] for tensor in tensors]

        return {"inputs": listed(self.inputs), "outputs": listed(self.outputs), "batch": self.max_batch_size}

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> Contract:
        def tensors(listed: list[Any]) -> list[Tensor]:
            return [Tensor(name, dtype, shape, optional=optional) for name, dtype, shape, optional in listed]

        return cls(tensors(described["inputs"]), tensors(described["outputs"]), described["batch"])

    def _axes(self, tensor: Tensor) -> tuple[int | str, ...]:
        return (_BATCH, *tensor.shape[1:]) if self.max_batch_size else tensor.shape

    def _settled(self, tensor: Tensor, sizes: dict[str, int]) -> Tensor:
        shape = [sizes.get(axis, -1) if isinstance(axis, str) else axis for axis in self._axes(tensor)]
        return Tensor(tensor.name, tensor.dtype, shape, optional=tensor.optional)
