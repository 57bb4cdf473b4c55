"""The messages of amdinfer's gRPC service, and their conversion to and from the client's objects.

Its KServe calls have the same messages as Triton's. Only the calls that amdinfer adds are defined here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tritonclient.grpc import service_pb2

from amdinfer_client import (
    DataType,
    InferenceRequest,
    InferenceResponse,
    InvalidArgumentError,
    RequestParameters,
)
from amdinfer_server.gateway import codec

_PACKAGE = "amdinfer_gateway"
# Fields are numbered from 1. On the wire, a map is a list of entries.
_ADDED = {
    "Entry": ["string key", "inference.InferParameter value"],
    "ModelListRequest": [],
    "ModelListResponse": ["repeated string models"],
    # 0.3 has the parameters second, and 0.4 the version.
    "ModelLoadRequest": ["string name", "repeated bytes second", "repeated Entry parameters"],
    "ModelLoadResponse": [],
    "ModelUnloadRequest": ["string name", "string version"],
    "ModelUnloadResponse": [],
    "WorkerLoadRequest": ["string name", "repeated Entry parameters"],
    "WorkerLoadResponse": ["string endpoint"],
    "WorkerUnloadRequest": ["string name"],
    "WorkerUnloadResponse": [],
    "HasHardwareRequest": ["string name", "uint32 num"],
    "HasHardwareResponse": ["bool found"],
}
_ENTRY_START = b"\n"
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    **dict.fromkeys(("FP16", "BF16", "FP32"), "fp32_contents"),
    "FP64": "fp64_contents",
}


def _define() -> dict[str, Any]:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto3", dependency=[service_pb2.DESCRIPTOR.name]
    )
    for message, fields in _ADDED.items():
        described = file.message_type.add(name=message)
        for number, field in enumerate(fields, 1):
            *repeated, kind, name = field.split()
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            entry = described.field.add(name=name, number=number, label=label)
            if kind.islower():
                entry.type = Field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                entry.type = Field.TYPE_MESSAGE
                entry.type_name = f".{kind}" if "." in kind else f".{_PACKAGE}.{kind}"
    defined = descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(defined[name]) for name in _ADDED}


_CLASSES = _define()


def message_class(name: str) -> Any:
    return _CLASSES.get(name) or getattr(service_pb2, name)


def read_parameters(entries: Iterable[Any]) -> RequestParameters:
    return codec.read_parameters(_values((entry.key, entry.value) for entry in entries))


def read_load(message: Any) -> tuple[RequestParameters, str]:
    """The parameters and the version, in either release's layout."""
    entries, version = list(message.parameters), ""
    for value in message.second:
        if value.startswith(_ENTRY_START):
            entries.append(_CLASSES["Entry"].FromString(value))
        else:
            version = value.decode(errors="replace")
    return read_parameters(entries), version


def read_request(message: Any) -> InferenceRequest:
    raws = list(message.raw_input_contents)
    if raws and len(raws) != len(message.inputs):
        raise InvalidArgumentError("raw_input_contents must have one entry for each input, or none")
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
            "parameters": _values(tensor.parameters.items()),
            "data": _raw_data(tensor, raws[index]) if raws else _typed_data(tensor),
        }
        for index, tensor in enumerate(message.inputs)
    ]
    outputs = [{"name": output.name} for output in message.outputs]
    parameters = _values(message.parameters.items())
    return codec.read_request(
        {"id": message.id, "parameters": parameters, "inputs": inputs, "outputs": outputs}
    )


def response_message(response: InferenceResponse, version: str) -> Any:
    message = service_pb2.ModelInferResponse(
        model_name=response.model, model_version=response.version, id=response.id
    )
    for output in response.getOutputs():
        tensor = message.outputs.add(**codec.tensor_document(output, version))
        array = np.asarray(output).reshape(-1)
        if output.datatype == DataType.STRING:
            tensor.contents.bytes_contents.append(array.tobytes())
        else:
            getattr(tensor.contents, _CONTENTS[tensor.datatype]).extend(array.tolist())
    return message


def _values(parameters: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: next((value for _, value in parameter.ListFields()), None) for key, parameter in parameters}


def _typed_data(tensor: Any) -> list[Any]:
    datatype = DataType(tensor.datatype)
    if datatype != DataType.STRING:
        return list(getattr(tensor.contents, _CONTENTS[datatype.str()]))
    # amdinfer's client sends its text up to the next NUL in memory, and its server goes by the shape.
    size = max(math.prod(tensor.shape), 0)
    return [text[:size].decode(errors="surrogateescape") for text in tensor.contents.bytes_contents]


def _raw_data(tensor: Any, raw: bytes) -> list[Any]:
    datatype = DataType(tensor.datatype)
    if datatype == DataType.STRING:
        if len(raw) != 4 + int.from_bytes(raw[:4], "little"):
            raise InvalidArgumentError("raw BYTES data must be one string, after its 32-bit length")
        return [raw[4:].decode(errors="surrogateescape")]
    if len(raw) % datatype.size():
        raise InvalidArgumentError(f"{len(raw):,} raw bytes are not a whole number of {datatype} values")
    return list(np.frombuffer(raw, codec.numpy_type(datatype)).tolist())
