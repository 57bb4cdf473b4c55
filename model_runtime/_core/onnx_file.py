"""Read what an ONNX file declares, stepping over its weights.

`onnx.load` would copy every weight twice and cost a large import, in processes that only want the
names and shapes. So this walks the few protobuf fields that matter; the numbers are those of onnx.proto.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from model_runtime._core.tensor_spec import Axes, DataType, TensorSpec
from model_runtime._errors import ModelFileError

_MODEL_IR_VERSION, _MODEL_GRAPH = 1, 7
_GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT, _GRAPH_SPARSE_INITIALIZER = 5, 11, 12, 15
_SPARSE_VALUES = 1
_TENSOR_NAME, _TENSOR_EXTERNAL_DATA = 8, 13
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_ELEMENT, _TYPE_SHAPE = 1, 1, 2
_TYPES_NOT_TENSORS = (4, 5, 8, 9)  # sequence, map, sparse tensor, optional
_SHAPE_AXIS, _AXIS_SIZE, _AXIS_NAME = 1, 1, 2

_HOLDS = {
    "model": {_MODEL_GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", _GRAPH_INITIALIZER: "tensor", _GRAPH_SPARSE_INITIALIZER: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {_SPARSE_VALUES: "tensor", 2: "tensor"},
}
"""For each kind of message, the fields under which a tensor may lie."""

_FIRST_IR_WITH_OVERRIDABLE_WEIGHTS = 4
_POPEF_ADVICE = (
    "A PopEF file holds code compiled for an IPU, which cannot run here or be converted back. Pass the "
    "ONNX file that it was compiled from, or export one (torch.onnx.export, tf2onnx)"
)


@dataclass(frozen=True)
class Declared:
    inputs: tuple[TensorSpec, ...]
    weights: tuple[TensorSpec, ...]
    """Inputs for which the file holds a value that a caller may replace."""
    outputs: tuple[TensorSpec, ...]
    data_files: frozenset[str]


class NotATensorError(ModelFileError):
    """An input or output is a sequence or a map, or has a packed element type."""


class _Undeclared(Exception):
    """A tensor has no element type."""


class _Message:
    """A protobuf message that is still in the file."""

    def __init__(self, data: bytes | mmap.mmap, start: int, end: int) -> None:
        self._data = data
        self._numbers: dict[int, int] = {}
        self._spans: dict[int, list[tuple[int, int]]] = {}
        position = start
        while position < end:
            key, position = self._varint(position)
            field, wire_type = key >> 3, key & 7
            if wire_type == 0:
                self._numbers[field], position = self._varint(position)
            elif wire_type == 2:
                length, position = self._varint(position)
                self._spans.setdefault(field, []).append((position, position + length))
                position += length
            elif wire_type in (1, 5):
                position += 8 if wire_type == 1 else 4
            else:
                raise ValueError("unknown wire type")
            if field == 0 or position > end:
                raise ValueError("a field runs past its message")

    def _varint(self, position: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
        raise ValueError("a number is too long")

    def number(self, field: int) -> int | None:
        return self._numbers.get(field)

    def text(self, field: int) -> str:
        start, end = self._spans.get(field, [(0, 0)])[-1]
        return self._data[start:end].decode()

    def children(self, field: int, holding: bytes = b"") -> Iterator[_Message]:
        spans = self._spans.get(field, ())
        return (_Message(self._data, *span) for span in spans if self._data.find(holding, *span) >= 0)

    def child(self, field: int) -> _Message | None:
        return next(self.children(field), None)


def read_declared(source: Path | bytes) -> Declared:
    with _explaining(source):
        with contextlib.suppress(_Undeclared), _content(source) as data:
            declared = _parse(data)
            if all(output.shape is not None for output in declared.outputs):
                return declared
        return _parse(_with_inferred_shapes(source))


def read_data_files(path: Path) -> frozenset[str]:
    """The external data files that a model names, whatever its inputs and outputs are."""
    with _explaining(path), _content(path) as data:
        model = _Message(data, 0, len(data))
        if model.number(_MODEL_IR_VERSION) is None:
            raise ValueError("no model")
        return frozenset(_data_files(model))


@contextlib.contextmanager
def _explaining(source: Path | bytes) -> Iterator[None]:
    label = "the model" if isinstance(source, bytes) else f"'{source}'"
    try:
        yield
    except ModelFileError:
        raise
    except OSError as error:
        advice = f". {_POPEF_ADVICE}" if label.lower().endswith(".popef'") else ""
        raise ModelFileError(f"cannot read {label}: {error.strerror}{advice}") from error
    except _Undeclared as error:
        raise ModelFileError(f"{label} gives no element type for '{error}'; export it again") from None
    except (ValueError, IndexError, RecursionError) as error:
        raise ModelFileError(f"{label} is not an ONNX model. {_advice(source)}") from error


def _advice(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        head = source[:64]
    else:
        with source.open("rb") as file:
            head = file.read(64)
    if b"popef" in head.lower() or (isinstance(source, Path) and source.suffix.lower() == ".popef"):
        return _POPEF_ADVICE
    if head.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`"
    return "It is cut short or in another format (PopEF and .ort files cannot be used): pass a .onnx file"


@contextlib.contextmanager
def _content(source: Path | bytes) -> Iterator[bytes | mmap.mmap]:
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _with_inferred_shapes(source: Path | bytes) -> bytes:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

    data = source if isinstance(source, bytes) else source.read_bytes()
    try:
        return bytes(onnx.shape_inference.infer_shapes(data).SerializeToString())
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, DecodeError):
        return data


def _parse(data: bytes | mmap.mmap) -> Declared:
    model = _Message(data, 0, len(data))
    graph, ir_version = model.child(_MODEL_GRAPH), model.number(_MODEL_IR_VERSION)
    if graph is None or ir_version is None:
        raise ValueError("no graph")
    stored = list(graph.children(_GRAPH_INITIALIZER))
    for sparse in graph.children(_GRAPH_SPARSE_INITIALIZER):
        stored.extend(sparse.children(_SPARSE_VALUES))
    stored_names = {tensor.text(_TENSOR_NAME) for tensor in stored}

    inputs, weights = [], []
    for value in graph.children(_GRAPH_INPUT):
        if value.text(_VALUE_NAME) not in stored_names:
            inputs.append(_spec(value))
        elif ir_version >= _FIRST_IR_WITH_OVERRIDABLE_WEIGHTS:
            try:
                weights.append(_spec(value))
            except ModelFileError:
                continue  # A packed 4-bit weight cannot be replaced, but the model still runs.
    outputs = {spec.name: spec for spec in map(_spec, graph.children(_GRAPH_OUTPUT))}
    if not outputs:
        raise ValueError("no outputs")
    return Declared(tuple(inputs), tuple(weights), tuple(outputs.values()), frozenset(_data_files(model)))


def _data_files(message: _Message, kind: str = "model") -> Iterator[str]:
    """Tensors lie at any depth: in constants, subgraphs and functions as well as among the weights."""
    if kind == "tensor":
        entries = message.children(_TENSOR_EXTERNAL_DATA)
        yield from (
            os.path.normpath(e.text(_ENTRY_VALUE)) for e in entries if e.text(_ENTRY_KEY) == "location"
        )
        return
    for field, inner in _HOLDS[kind].items():
        # Searching a node is quicker than parsing it, but a weight's bytes are best left unread.
        for child in message.children(field, b"location" if inner == "node" else b""):
            yield from _data_files(child, inner)


def _spec(value: _Message) -> TensorSpec:
    name, kind = value.text(_VALUE_NAME), value.child(_VALUE_TYPE)
    if kind and any(kind.child(field) for field in _TYPES_NOT_TENSORS):
        raise NotATensorError(
            f"'{name}' is a sequence, map, optional or sparse value, and only dense tensors can be passed. "
            "Export the model with tensors (for scikit-learn, options={'zipmap': False})"
        )
    tensor = kind.child(_TYPE_TENSOR) if kind else None
    code = tensor.number(_TYPE_ELEMENT) if tensor else None
    if tensor is None or not code:
        raise _Undeclared(name)
    try:
        data_type = DataType(code)
    except ValueError:
        raise NotATensorError(
            f"'{name}' has ONNX element type {code}, which cannot be passed; add a Cast to the model"
        ) from None
    return TensorSpec(name, data_type, _axes(tensor.child(_TYPE_SHAPE)))


def _axes(shape: _Message | None) -> Axes | None:
    return None if shape is None else tuple(map(_axis, shape.children(_SHAPE_AXIS)))


def _axis(axis: _Message) -> int | str:
    size = axis.number(_AXIS_SIZE)
    if size is not None:
        return size if size < 2**63 else -1
    name = axis.text(_AXIS_NAME)
    # Some exporters write these for every unknown axis, so they do not tie two axes together.
    return -1 if name in ("", "?", "-1", "None") else name
