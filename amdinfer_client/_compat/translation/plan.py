"""Everything about a translation that stays the same while requests keep their layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from amdinfer_client._compat.datatype import VALUES, Value, is_bytes
from amdinfer_client._compat.messages import InferenceRequest, InferenceResponse
from amdinfer_client._compat.parameters import Scalar
from amdinfer_client._compat.tensors import InferenceRequestInput
from amdinfer_client._compat.translation.describe import Manner, datatype_of
from amdinfer_client._compat.translation.inputs import plan_inputs
from amdinfer_client._errors import BadStatus

if TYPE_CHECKING:
    from amdinfer_client._routing import Signature

_RESERVED = ("timeout", "headers", "binary_data_output")
_FOR_THE_SCHEDULER = ("priority", "sequence_id", "sequence_start", "sequence_end")
_new, _STRING = object.__new__, Value.STRING


class Plan:
    """Making one checks the request. Its methods run for every request, so they do the least they can."""

    __slots__ = (
        "_asked",
        "_drop_batch",
        "_inputs",
        "_is_0_4",
        "_model",
        "_name",
        "_outputs",
        "_steps",
        "known_outputs",
        "signature",
    )

    def __init__(self, signature: Signature, request: InferenceRequest, loaded_as_0_4: bool = False) -> None:
        self.signature = signature
        steps = plan_inputs(signature, request._inputs)
        self._inputs = [(index, step.name, step.convert) for index, step in enumerate(steps)]
        manner = Manner.of(signature, loaded_as_0_4)
        worker, self._is_0_4 = manner.last, manner.is_0_4
        self._model = manner.response_model() if worker else signature.name
        self._drop_batch = bool(worker and worker.runs_a_model) or (
            bool(steps) and all(step.added_batch for step in steps)
        )
        self._name = manner.output_name(request._inputs[0].name if request._inputs else None)
        self._asked = [output.name for output in request._outputs]
        is_text = {tensor.name: datatype_of(tensor) is Value.STRING for tensor in signature.outputs}
        self.known_outputs = frozenset(is_text)
        if self._asked and worker is None and self.known_outputs.issuperset(self._asked):
            is_text = {name: is_text[name] for name in self._asked}
            self._asked = []
        self._outputs = list(is_text.items())

    def arguments(self, request: InferenceRequest) -> tuple[dict[str, Any], dict[str, Scalar] | None]:
        """The arrays by name, and the parameters."""
        arrays = {}
        tensors: list[Any] = request._inputs
        has_parameters = request._parameters is not None
        for index, name, convert in self._inputs:
            tensor = tensors[index]
            arrays[name] = tensor._data if convert is None else convert(tensor._data)
            if tensor._parameters is not None and tensor._parameters._values:
                has_parameters = True
        return arrays, self._parameters(request) if has_parameters else None

    def response(
        self, request: InferenceRequest, arrays: Mapping[str, Any], transport: str
    ) -> InferenceResponse:
        outputs = []
        for name, is_text in self._outputs:
            array = arrays.get(name)
            if array is None:
                continue
            shape = array.shape
            output = _new(InferenceRequestInput)
            if is_text:
                output._is_bytes = self._is_0_4 or any(map(is_bytes, request._inputs))
                array = self._text(name, array)
                shape = array.shape
            elif self._drop_batch and len(shape) > 1 and shape[0] == 1:
                shape = shape[1:]
            output._name = name if self._name is None else self._name
            output._shape = shape
            output._datatype = _STRING if is_text else VALUES[array.dtype]
            output._parameters = None
            output._data = array
            outputs.append(output)
        if self._asked:
            for output, name in zip(outputs, self._asked, strict=False):
                output._name = name or output._name

        response = _new(InferenceResponse)
        response.id = request._id
        response.model = self._model
        response.transport, response.version = transport, getattr(arrays, "version", "")
        response._outputs = outputs
        response._error = response._parameters = response._context = None
        return response

    def _text(self, name: str, array: np.ndarray) -> np.ndarray:
        if array.dtype != object:
            return array
        if array.size != 1:
            raise BadStatus(
                f"the output '{name}' of '{self.signature.name}' holds {array.size} strings, but an amdinfer "
                "tensor holds one; call infer() for this model"
            )
        return np.frombuffer(bytearray(array.item()), np.uint8)

    def _parameters(self, request: InferenceRequest) -> dict[str, Scalar]:
        """Triton's tensors carry none, so those of the inputs join the request's, which win."""
        sources = [*(tensor._parameters for tensor in reversed(request._inputs)), request._parameters]
        return {self._unreserved(key): value for source in sources for key, value in source or ()}

    def _unreserved(self, key: str) -> str:
        """These names mean nothing to amdinfer, but Triton would refuse them or act on them."""
        reserved = key in _RESERVED or key.startswith("triton_")
        return f"amdinfer_{key}" if reserved or (self.signature.ours and key in _FOR_THE_SCHEDULER) else key
