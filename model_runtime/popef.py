"""The PopEF types that model_runtime's signatures use, describing an ONNX model.

Write `from model_runtime import popef` where a program had `import popef`.
"""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from model_runtime._core.onnx_file import read_declared
from model_runtime._core.tensor_spec import (
    DataType,
    TensorSpec,
    nominal_shape,
    popefTypeToNumpyDType,
    substitute,
)
from model_runtime._errors import ModelFileError

__all__ = [
    "Anchor",
    "DataType",
    "Metadata",
    "Model",
    "ModelBuilder",
    "ProgramFlow",
    "Reader",
    "TensorInfo",
    "TensorSpec",
    "popefTypeToNumpyDType",
]

_Path = str | os.PathLike[str]


class ProgramFlow:
    """Every model has three programs: take replacement weights, run once, and save (which is empty)."""

    def load(self) -> list[int]:
        return [0]

    def main(self) -> list[int]:
        return [1]

    def save(self) -> list[int]:
        return [2]


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's type and shape, in which an axis that varies counts as 1."""

    spec: TensorSpec

    def shape(self) -> list[int]:
        return nominal_shape(self.spec.shape)

    def dataType(self) -> DataType:
        return self.spec.data_type

    def numpyDType(self) -> np.dtype:
        return self.spec.dtype

    def sizeInBytes(self) -> int:
        return math.prod(self.shape()) * self.spec.dtype.itemsize


@dataclass(frozen=True)
class Anchor:
    """A named input or output, and the program that transfers it."""

    spec: TensorSpec
    _is_input: bool
    _programs: tuple[int, ...]

    def name(self) -> str:
        return self.spec.name

    def handle(self) -> str:
        return self.spec.name

    def tensorInfo(self) -> TensorInfo:
        return TensorInfo(self.spec)

    def isInput(self) -> bool:
        return self._is_input

    def programs(self) -> list[int]:
        return list(self._programs)


@dataclass(frozen=True)
class Metadata:
    _anchors: tuple[Anchor, ...]

    def anchors(self) -> list[Anchor]:
        return list(self._anchors)

    def programFlow(self) -> ProgramFlow:
        return ProgramFlow()

    def numIpus(self) -> int:
        """An ONNX model runs on one device."""
        return 1

    def replicationFactor(self) -> int:
        return 1


class Model:
    """An ONNX model's declared tensors, read without loading its weights.

    `source` is a path, a serialized model, or a list of one ONNX file and its external data files.
    `axis_sizes` fixes named axes, as compiling for an IPU would have.

    `inputs` must be given for each run. `weights` are the inputs that have a value in the file.
    """

    def __init__(
        self, source: _Path | bytes | Iterable[_Path], *, axis_sizes: Mapping[str, int] | None = None
    ) -> None:
        self.source: Path | bytes
        others: list[Path] = []
        if isinstance(source, bytes):
            self.source = source
        else:
            self.source, *others = _model_first(source)
        declared = read_declared(self.source)
        if isinstance(self.source, Path):
            _check_data_files(self.source, declared.data_files, others)

        self.axis_sizes = {name: operator.index(size) for name, size in (axis_sizes or {}).items()}
        named = {axis for spec in declared.inputs for axis in spec.shape or () if isinstance(axis, str)}
        for name, size in self.axis_sizes.items():
            if name not in named or size < 1:
                raise ValueError(
                    f"axis_sizes has {name!r}: {size}; give sizes above 0 to these axes: {sorted(named)}"
                )
        self.inputs, self.weights, self.outputs = (
            tuple(replace(spec, shape=substitute(spec.shape, self.axis_sizes)) for spec in specs)
            for specs in (declared.inputs, declared.weights, declared.outputs)
        )
        load, main = tuple(ProgramFlow().load()), tuple(ProgramFlow().main())
        self.metadata = Metadata(
            (
                *(Anchor(spec, True, main) for spec in self.inputs),
                *(Anchor(spec, True, load) for spec in self.weights),
                *(Anchor(spec, False, main) for spec in self.outputs),
            )
        )

    def __repr__(self) -> str:
        source = f"<{len(self.source)} bytes>" if isinstance(self.source, bytes) else repr(str(self.source))
        return f"Model({source})"


ModelSource = Model | _Path | bytes | Iterable[_Path]


def as_model(*alternatives: ModelSource | None) -> Model:
    """Open the model that was given under one of a constructor's several names for it."""
    given = [source for source in alternatives if source is not None]
    if len(given) != 1:
        raise TypeError("give one model: a path, PopefPaths or a popef.Model")
    return given[0] if isinstance(given[0], Model) else Model(given[0])


class Reader:
    """Collects the files of a model for `ModelBuilder`."""

    def __init__(self) -> None:
        self.paths: list[_Path] = []

    def parseFile(self, path: _Path) -> None:
        self.paths.append(path)


class ModelBuilder:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def createModel(self) -> Model:
        return Model(self._reader.paths)


def _model_first(source: _Path | Iterable[_Path]) -> list[Path]:
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not given:
        raise ModelFileError("no model file was given")
    # Absolute, since a reset opens the file again, perhaps from another working directory.
    paths = dict.fromkeys(Path(path).absolute() for path in given)
    return sorted(paths, key=lambda path: path.suffix.lower() != ".onnx")


def _check_data_files(model: Path, names: Iterable[str], given: Iterable[Path]) -> None:
    needed = {(model.parent / name).resolve() for name in names}
    for path in sorted(needed):
        if not path.is_file():
            raise ModelFileError(f"'{model}' keeps weights in '{path}', which is missing; copy it there too")
    for path in given:
        if path.resolve() not in needed:
            raise ModelFileError(
                f"'{path}' is not a data file of '{model}'; pass one ONNX model, and no PopEF files"
            )
