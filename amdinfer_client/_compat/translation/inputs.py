"""Which declared input each of a request's tensors is, and how its data is to be viewed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from amdinfer_client._compat.datatype import NUMPY_TYPES, VALUES, Value
from amdinfer_client._compat.tensors import InferenceRequestInput
from amdinfer_client._compat.translation.describe import Manner, datatype_of
from amdinfer_client._compat.translation.shapes import Shape, fit_shape
from amdinfer_client._errors import RequestRejectedError
from shm.tensors.spec import Tensor

if TYPE_CHECKING:
    from amdinfer_client._routing import Signature


class InputStep(NamedTuple):
    name: str
    convert: Callable[[np.ndarray], np.ndarray] | None
    """None when the data is already as the model takes it."""
    added_batch: bool


def plan_inputs(signature: Signature, tensors: Sequence[InferenceRequestInput]) -> list[InputStep]:
    steps = []
    for index, (tensor, declared) in enumerate(zip(tensors, _match(signature, tensors), strict=True)):
        label = f"input {index}{f' ({tensor.name!r})' if tensor.name else ''} for '{signature.name}'"
        steps.append(_plan_input(signature, tensor, declared, label))
    return steps


def _match(signature: Signature, tensors: Sequence[InferenceRequestInput]) -> list[Tensor]:
    worker = Manner.of(signature).first
    positions = _positions(signature.inputs)
    fewest = len(positions) if worker else sum(not choices[0].optional for choices in positions)
    expected = ", ".join(" or ".join(map(_described, choices)) for choices in positions) or "none"
    if not fewest <= len(tensors) <= len(positions):
        raise RequestRejectedError(
            f"the request has {len(tensors)} input(s), but '{signature.name}' takes {expected}"
        )

    by_name = {tensor.name: tensor for tensor in signature.inputs}
    names = [tensor.name for tensor in tensors]
    if worker is None or (worker.runs_a_model and len(positions) > 1):
        if len(by_name.keys() & names) == len(names):
            return [by_name[name] for name in names]
        named_once = [name for name in names if name in by_name and names.count(name) == 1]
        if any(by_name[name] not in positions[names.index(name)] for name in named_once):
            raise RequestRejectedError(
                f"the inputs {names} are neither all named nor ordered as '{signature.name}' "
                f"takes them: {expected}"
            )
    return [
        choices[-1] if tensor._datatype is Value.STRING else choices[0]
        for tensor, choices in zip(tensors, positions, strict=False)
    ]


def _positions(inputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """The inputs in order, where optional `X` and `X_text` are two forms of one."""
    optional = {tensor.name: tensor for tensor in inputs if tensor.optional}
    text_forms = {name: text for name in optional if (text := optional.get(f"{name}_text")) and text.is_text}
    return [
        [tensor, text_forms[tensor.name]] if tensor.name in text_forms else [tensor]
        for tensor in inputs
        if tensor not in text_forms.values()
    ]


def _described(tensor: Tensor) -> str:
    return f"'{tensor.name}' {datatype_of(tensor).name} {list(tensor.dims)}"


def _plan_input(
    signature: Signature, tensor: InferenceRequestInput, declared: Tensor, label: str
) -> InputStep:
    data = tensor._data
    if data is None:
        raise RequestRejectedError(f"{label} has no data; call one of its set...Data methods")
    any_layout = Manner.of(signature).first is not None
    given: Shape
    if declared.dtype == object and tensor._datatype is Value.STRING:
        dtype, given = np.dtype(np.uint8), (1,)
    else:
        dtype = _element_type(tensor, data.dtype, declared, label, any_layout)
        given = (data.nbytes,) if tensor._datatype is Value.STRING else tensor._shape
    nbytes = _bytes_to_send(tensor, data, dtype, label)

    fit = fit_shape(given, declared.dims, batched=signature.max_batch_size > 0, any_layout=any_layout)
    if fit is None:
        raise RequestRejectedError(f"{label} has shape {list(given)}; expected {_described(declared)}")
    if declared.dtype == object:
        return InputStep(declared.name, _as_one_string(fit.shape), fit.added_batch)
    return InputStep(declared.name, _as_view(data, nbytes, dtype, fit.shape), fit.added_batch)


def _element_type(
    tensor: InferenceRequestInput, held: np.dtype, declared: Tensor, label: str, unchecked: bool
) -> np.dtype:
    """amdinfer moves bytes and never converts, so scripts get away with a few mismatches. Allow those."""
    stated = NUMPY_TYPES[tensor._datatype]
    datatype_left_unset = tensor._datatype is Value.UINT32 and held == declared.dtype
    if datatype_left_unset and held.itemsize == stated.itemsize:
        return held
    raw_bytes = held in (np.uint8, np.int8) or (held == np.uint16 and stated == np.float16)
    if not (held == stated or raw_bytes or _differ_in_sign(held, stated)):
        raise RequestRejectedError(
            f"{label} holds {VALUES[held].name} data, but its datatype is {tensor.datatype}; set them alike"
        )
    if not (stated == declared.dtype or (unchecked and _differ_in_sign(stated, declared.dtype))):
        raise RequestRejectedError(f"{label} is {tensor.datatype}; expected {_described(declared)}")
    return declared.dtype


def _differ_in_sign(one: np.dtype, other: np.dtype) -> bool:
    return {one.kind, other.kind} == {"i", "u"} and one.itemsize == other.itemsize


def _bytes_to_send(tensor: InferenceRequestInput, data: np.ndarray, dtype: np.dtype, label: str) -> int:
    shape = tensor._shape
    needed = math.prod(shape) * dtype.itemsize
    is_text = tensor._datatype is Value.STRING
    if needed == data.nbytes or (is_text and shape in ((), (1,))):
        return data.nbytes
    # amdinfer's own BERT example hands over ten rows under the shape of one.
    if data.ndim > 1 and data.shape[1:] == shape[1:] and data.dtype == dtype and needed < data.nbytes:
        warnings.warn(
            f"{label} holds more rows than its shape {list(shape)}; they are not sent", stacklevel=1
        )
        return needed
    unit = "bytes" if is_text else "elements"
    raise RequestRejectedError(
        f"{label} holds {data.nbytes / dtype.itemsize:.15g} {unit} of {tensor.datatype}, "
        f"but its shape {list(shape)} takes {math.prod(shape)}"
    )


def _as_view(
    sample: np.ndarray, nbytes: int, dtype: np.dtype, shape: Shape
) -> Callable[[np.ndarray], np.ndarray] | None:
    if sample.dtype != dtype or sample.nbytes != nbytes:
        return lambda data: data.reshape(-1).view(np.uint8)[:nbytes].view(dtype).reshape(shape)
    return None if sample.shape == shape else lambda data: data.reshape(shape)


def _as_one_string(shape: Shape) -> Callable[[np.ndarray], np.ndarray]:
    return lambda data: np.array([data.tobytes()], object).reshape(shape)
