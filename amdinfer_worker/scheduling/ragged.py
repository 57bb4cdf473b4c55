"""Batches of requests whose shapes differ: `allow_ragged_batch`, `batch_input` and `batch_output`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amdinfer_worker.errors import BadInput, WorkerError
from amdinfer_worker.running.jobs import Job
from amdinfer_worker.running.merging import Merger, joined
from amdinfer_worker.worker import Arrays, Inputs
from shm.protocol.reserved import HIDDEN_TENSORS
from shm.tensors.contract import Contract
from shm.tensors.spec import Tensor, mismatch

Shapes = Sequence[tuple[int, ...]]


def _counts(shapes: Shapes) -> list[int]:
    return list(map(math.prod, shapes))


def _item_shapes(shapes: Shapes) -> np.ndarray:
    return np.repeat([shape[1:] for shape in shapes], [shape[0] for shape in shapes], axis=0)


_BATCH_INPUTS: dict[str, Callable[[Shapes], Any]] = {
    "BATCH_ELEMENT_COUNT": _counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda shapes: np.cumsum(_counts(shapes)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda shapes: np.cumsum([0, *_counts(shapes)]),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda shapes: np.zeros(max(_counts(shapes)), np.int8),
    "BATCH_ITEM_SHAPE": _item_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda shapes: _item_shapes(shapes).ravel(),
}


@dataclass(frozen=True)
class _BatchInput:
    tensor: Tensor
    source: str
    from_shapes: Callable[[Shapes], Any]


class Ragged:
    """What a config asks for. It is false if it asks for none of this."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        flat = {entry["name"] for entry in config.get("input", ()) if entry.get("allow_ragged_batch")}
        self.flat = flat - HIDDEN_TENSORS
        self.batch_inputs = {
            name: _batch_input(name, entry)
            for entry in config.get("batch_input", ())
            for name in entry.get("target_name", ())
        }
        self.scattered = {
            name: entry["source_input"][0]
            for entry in config.get("batch_output", ())
            for name in entry.get("target_name", ())
        }
        """For each batch output, the input whose shape it takes."""

    def __bool__(self) -> bool:
        return bool(self.flat or self.batch_inputs or self.scattered)

    def model_inputs(self, listed: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return *_flattened(listed, self.flat), *(each.tensor for each in self.batch_inputs.values())

    def model_outputs(self, listed: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _flattened(listed, self.scattered)

    def check(self, contract: Contract) -> None:
        """`contract` is that of one request."""
        inputs = {tensor.name: tensor for tensor in contract.inputs}
        for source in (*(each.source for each in self.batch_inputs.values()), *self.scattered.values()):
            if inputs[source].optional:
                raise WorkerError(f"'{source}' is a source_input, so it cannot be optional")
        for tensor in contract.outputs:
            if (name := self.scattered.get(tensor.name)) and -1 in tensor.dims[len(inputs[name].dims) :]:
                raise WorkerError(
                    f"the batch_output {tensor} takes each -1 from the same axis of {inputs[name]}, "
                    "which has too few; correct its dims"
                )


class RaggedMerger(Merger):
    joins_lone_requests = True

    def __init__(self, contract: Contract, keeps_state: bool, ragged: Ragged) -> None:
        super().__init__(contract, keeps_state)
        self._ragged = ragged
        taken = {tensor.name for tensor in contract.inputs}
        self._batch_inputs = {name: each for name, each in ragged.batch_inputs.items() if name in taken}

    def kind(self, job: Job) -> Hashable:
        flat = self._ragged.flat
        return frozenset((name, None if name in flat else shape) for name, shape in job.plan.row_shapes)

    def join(self, group: Sequence[Job], arrays: Any) -> Inputs:
        merged = {}
        for name in group[0].inputs:
            parts = [
                job.inputs[name].ravel() if name in self._ragged.flat else job.inputs[name] for job in group
            ]
            merged[name] = arrays.concatenate(parts) if len(parts) > 1 else parts[0]
        for name, each in self._batch_inputs.items():
            shapes = [job.inputs[each.source].shape for job in group]
            merged[name] = arrays.asarray(_exactly(each.from_shapes(shapes), each.tensor))
        return joined(group, merged)

    def split(self, outputs: Arrays, group: Sequence[Job]) -> Iterator[Arrays]:
        names = [name for name in group[0].plan.outputs if name in outputs]
        parts = {name: self._parts(name, outputs[name], group) for name in names}
        for index, job in enumerate(group):
            share = {name: parts[name][index] for name in names}
            for name, array in share.items():
                if problem := mismatch([job.plan.outputs[name]], name, array.dtype, array.shape):
                    raise WorkerError(f"the worker's output {problem}")
            yield share

    def _parts(self, name: str, array: Any, group: Sequence[Job]) -> list[Any]:
        if source := self._ragged.scattered.get(name):
            shapes = [_settled(job.plan.outputs[name].dims, job.inputs[source].shape) for job in group]
            parts = _cut(array.reshape(-1), _counts(shapes), f"'{name}' has {array.size:,} elements")
            return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        array = array.reshape(array.shape or 1)
        if group[0].plan.rows is None:
            return [array]
        return _cut(array, [job.plan.rows or 0 for job in group], f"'{name}' has {len(array):,} rows")


def _batch_input(name: str, entry: Mapping[str, Any]) -> _BatchInput:
    kind = entry.get("kind", "BATCH_ELEMENT_COUNT")
    if kind not in _BATCH_INPUTS:
        raise WorkerError(f"the batch_input kind {kind} is unknown; use one of {', '.join(_BATCH_INPUTS)}")
    dtype = np.float32 if entry.get("data_type") == "TYPE_FP32" else np.int32
    tensor = Tensor(name, dtype, [-1, -1] if kind == "BATCH_ITEM_SHAPE" else [-1])
    return _BatchInput(tensor, entry["source_input"][0], _BATCH_INPUTS[kind])


def _flattened(tensors: Sequence[Tensor], names: Any) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(tensor.name, tensor.dtype, [-1], optional=tensor.optional) if tensor.name in names else tensor
        for tensor in tensors
    )


def _exactly(values: Any, tensor: Tensor) -> np.ndarray:
    array = np.asarray(values).astype(tensor.dtype)
    if (array != values).any():
        raise BadInput(f"the batch_input {tensor} cannot hold {np.max(values):,}; send less")
    return array


def _settled(dims: Sequence[int], source: Sequence[int]) -> tuple[int, ...]:
    return tuple(source[axis] if size < 0 else size for axis, size in enumerate(dims))


def _cut(array: Any, sizes: Sequence[int], described: str) -> list[Any]:
    if len(array) != sum(sizes):
        raise WorkerError(f"the worker's output {described}; the batch needs {sum(sizes):,}")
    return [array[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]
