"""Checks what a worker returned against its declaration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.running.placement import Placement
from shm.tensors import strings
from shm.tensors.contract import Plan
from shm.tensors.spec import Tensor, describe, mismatch


def checked_outputs(outputs: Any, plan: Plan, placement: Placement) -> dict[str, Any]:
    if type(outputs) is not dict and not isinstance(outputs, Mapping):
        raise WorkerError(f"the worker returned {type(outputs).__name__}; it must return arrays by name")
    declared, native = plan.outputs, placement.arrays.ndarray
    checked = {}
    for name, array in outputs.items():
        tensor = declared.get(name)
        if plan.gives_strings and tensor and tensor.dtype.hasobject:
            array = _as_bytes(name, array)
        elif type(array) is not native:
            array = placement.adopt(array)
        if tensor is None or array.dtype != tensor.dtype or array.shape != tensor.shape:
            if tensor and {array.shape, tensor.shape} == {(), (1,)}:
                array = array.reshape(tensor.shape)
            if tensor is None or not _will_do(array, tensor, plan):
                problem = mismatch(list(declared.values()), name, array.dtype, array.shape)
                raise WorkerError(f"the worker's output {problem}")
        checked[name] = array
    if len(checked) < len(declared):
        missing = [tensor for tensor in declared.values() if not (tensor.optional or tensor.name in checked)]
        if missing:
            raise WorkerError(f"the worker did not return {describe(missing)}")
    return checked


def _as_bytes(name: str, value: Any) -> Any:
    try:
        return strings.as_bytes(value)
    except (TypeError, ValueError) as error:  # Such as the None that an unfilled `out` holds.
        raise WorkerError(f"the worker's output '{name}' is BYTES, and {error}") from None


def _will_do(array: Any, tensor: Tensor, plan: Plan) -> bool:
    if plan.exact_output_shapes:
        return tensor.accepts(array.dtype, array.shape)
    return bool(array.dtype == tensor.dtype and (plan.rows is None or array.shape[:1] == (plan.rows,)))
