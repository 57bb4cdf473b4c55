"""amdinfer's requests and responses."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from amdinfer_client._compat.parameters import (
    ParameterMap,
    RequestParameters,
    as_text,
    checked_parameters,
    empty_parameters,
)
from amdinfer_client._compat.releases import follows_0_4
from amdinfer_client._compat.tensors import InferenceRequestInput, copy_of


class InferenceRequestOutput:
    """An output that a request asks for, or the name to give it."""

    __slots__ = ("_name", "_parameters", "data")

    def __init__(self) -> None:
        self._name = ""
        self._parameters = empty_parameters()
        self.data: Any = None

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = as_text(name, "an output's name")

    @property
    def parameters(self) -> RequestParameters:
        return self._parameters

    @parameters.setter
    def parameters(self, parameters: RequestParameters | None) -> None:
        checked = checked_parameters(parameters)
        self._parameters = empty_parameters() if checked is None else checked

    def __repr__(self) -> str:
        return f"InferenceRequestOutput({self._name!r})"


class InferenceRequest:
    """The input tensors of one inference, in the order that the model takes them."""

    __slots__ = ("_id", "_inputs", "_outputs", "_parameters")

    def __init__(self) -> None:
        self._id = ""
        self._parameters: RequestParameters | None = None
        self._inputs: list[InferenceRequestInput] = []
        self._outputs: list[InferenceRequestOutput] = []

    @property
    def id(self) -> str:
        """Any text; the response carries the same."""
        return self._id

    @id.setter
    def id(self, id: str) -> None:
        self._id = as_text(id, "a request's id")

    @property
    def parameters(self) -> RequestParameters | None:
        """None until set, as in 0.3; 0.4 starts with an empty map."""
        if self._parameters is None and follows_0_4():
            self._parameters = ParameterMap()
        return self._parameters

    @parameters.setter
    def parameters(self, parameters: RequestParameters | None) -> None:
        self._parameters = checked_parameters(parameters)

    def addInputTensor(self, input: InferenceRequestInput) -> None:
        """Add the tensor as it is now, so that the same object can be changed and added again."""
        self._inputs.append(copy_of(input))

    def addOutputTensor(self, output: InferenceRequestOutput) -> None:
        if not isinstance(output, InferenceRequestOutput):
            raise TypeError(f"expected an InferenceRequestOutput, not {type(output).__name__}")
        self._outputs.append(copy.copy(output))

    def propagate(self) -> InferenceRequest:
        """A request with this one's id and requested outputs, and no inputs or parameters."""
        request = InferenceRequest()
        request._id, request._outputs = self._id, list(map(copy.copy, self._outputs))
        return request

    def getInputSize(self) -> int:
        return len(self._inputs)

    def getInputs(self) -> list[InferenceRequestInput]:
        return list(self._inputs)

    def getOutputs(self) -> list[InferenceRequestOutput]:
        return list(self._outputs)

    def __repr__(self) -> str:
        return f"InferenceRequest(id={self._id!r}, inputs={self._inputs})"


class InferenceResponse:
    """The outputs of one inference. `transport` says how they travelled, and `version` is the model's."""

    __slots__ = ("_context", "_error", "_outputs", "_parameters", "id", "model", "transport", "version")

    def __init__(self, error: str | None = None, /) -> None:
        self.id = ""
        self.model = ""
        self.transport = ""
        self.version = ""
        self._error = None if error is None else as_text(error, "an error message")
        self._outputs: list[InferenceRequestInput] = []
        self._parameters: RequestParameters | None = None
        self._context: dict[str, str] | None = None

    def addOutput(self, output: InferenceRequestInput) -> None:
        self._outputs.append(copy_of(output))

    def getOutputs(self) -> list[InferenceRequestInput]:
        return list(self._outputs)

    def isError(self) -> bool:
        """Never true of a response from a client, which raises instead."""
        return bool(self._error)

    def getError(self) -> str:
        return self._error or ""

    def getParameters(self) -> RequestParameters | None:
        """None for a response that was made from an error message."""
        if self._parameters is None and self._error is None:
            self._parameters = empty_parameters()
        return self._parameters

    def getContext(self) -> dict[str, str]:
        return dict(self._context or {})

    def setContext(self, context: Mapping[str, str]) -> None:
        self._context = dict(context)

    def __repr__(self) -> str:
        if self._error:
            return f"InferenceResponse({self._error!r})"
        return f"InferenceResponse(model={self.model!r}, id={self.id!r}, outputs={self._outputs})"
