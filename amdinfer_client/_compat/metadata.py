"""What a server says about itself and about a model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from amdinfer_client._compat.datatype import DataType, Value
from amdinfer_client._compat.tensors import Tensor

TypeOrShape = DataType | Value | Iterable[int]


@dataclass(slots=True)
class ServerMetadata:
    name: str = ""
    version: str = ""
    extensions: set[str] = field(default_factory=set)


class ModelMetadataTensor(Tensor):
    """A tensor that a model declares. An axis of -1 takes any size."""

    __slots__ = ()

    def __init__(self, name: str, datatype: TypeOrShape, shape: TypeOrShape) -> None:
        """0.4 gives the shape before the datatype."""
        both: Any = (datatype, shape) if isinstance(shape, DataType | Value) else (shape, datatype)
        super().__init__(name, *both)

    def getName(self) -> str:
        return self.name

    def getDataType(self) -> DataType:
        return self.datatype

    def getShape(self) -> list[int]:
        return self.shape


class ModelMetadata:
    """A model's name, platform and tensors."""

    __slots__ = ("_inputs", "_outputs", "_platform", "_ready", "name")

    def __init__(self, name: str, platform: str) -> None:
        self.name = name
        self._platform = platform
        self._ready = False
        self._inputs: list[ModelMetadataTensor] = []
        self._outputs: list[ModelMetadataTensor] = []

    def addInputTensor(self, name: str, datatype: TypeOrShape, shape: TypeOrShape) -> None:
        self._inputs.append(ModelMetadataTensor(name, datatype, shape))

    def addOutputTensor(self, name: str, datatype: TypeOrShape, shape: TypeOrShape) -> None:
        self._outputs.append(ModelMetadataTensor(name, datatype, shape))

    def getInputs(self) -> list[ModelMetadataTensor]:
        return list(self._inputs)

    def getOutputs(self) -> list[ModelMetadataTensor]:
        return list(self._outputs)

    def getPlatform(self) -> str:
        return self._platform

    def isReady(self) -> bool:
        return self._ready

    def setReady(self, ready: bool) -> None:
        self._ready = bool(ready)

    def __repr__(self) -> str:
        return f"ModelMetadata({self.name!r}, {self._platform!r}, {self._inputs} -> {self._outputs})"
