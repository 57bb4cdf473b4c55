"""KServe's gRPC messages for an inference."""

from __future__ import annotations

import contextlib
import math
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from tritonclient.grpc import service_pb2

from amdinfer_client import admin
from amdinfer_server.gateway.kserve import messages, shortcuts
from amdinfer_server.gateway.kserve.budget import PARSED_FACTOR, Charge
from amdinfer_server.gateway.kserve.faults import Fault, malformed
from amdinfer_server.gateway.kserve.messages import Answer, Inference, Tensor
from shm.limits import INLINE_BYTES, MAX_REQUEST_BYTES
from shm.tensors import strings

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


class Refusals:
    """Triton orders a stream's answers. So a request that we refuse goes to it as one for no model."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}

    def stand_in(self, data: bytes, fault: Fault) -> bytes:
        name, request_id = f"_amdinfer_{secrets.token_hex(8)}", ""
        self._reasons[name] = str(fault)
        with contextlib.suppress(DecodeError):
            if (
                len(rest := admin.cut_raw_contents(memoryview(data), admin.RAW_INPUTS)[0])
                <= MAX_REQUEST_BYTES
            ):
                request_id = service_pb2.ModelInferRequest.FromString(rest).id
        return service_pb2.ModelInferRequest(model_name=name, id=request_id).SerializeToString()

    def put_back(self, answer: bytes) -> bytes:
        if self._reasons and answer.startswith(b"\n"):  # It has an error_message.
            message = service_pb2.ModelStreamInferResponse.FromString(answer)
            if (name := re.search(r"_amdinfer_\w{16}", message.error_message)) and name[0] in self._reasons:
                message.error_message = self._reasons.pop(name[0])
                return message.SerializeToString()
        return answer


def parse(kind: Any, data: bytes, charge: Charge) -> Any:
    charge.add(len(data) * PARSED_FACTOR)
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise malformed(f"the message is not a {kind.DESCRIPTOR.name}") from None
    message.DiscardUnknownFields()
    return message


def read_request(data: bytes, charge: Charge) -> Inference:
    raw: list[Any] = []
    if len(data) > INLINE_BYTES:
        charge.add(len(data))  # Its tensors are copied once, to a worker or to Triton.
        data, raw = admin.cut_raw_contents(memoryview(data), admin.RAW_INPUTS)
    message = parse(service_pb2.ModelInferRequest, data, charge)
    for side in ("inputs", "outputs", "raw_input_contents"):
        messages.check_count(getattr(message, side), side)
    raw += message.raw_input_contents
    has_raw, unread = bool(raw), iter(raw)
    inputs = [_input(entry, unread if has_raw else None) for entry in message.inputs]
    if next(unread, None) is not None:
        raise malformed("raw_input_contents must have one entry for each input, and has more")
    return Inference(
        messages.checked_text(message.model_name, "model_name"),
        messages.checked_text(message.model_version, "model_version"),
        messages.checked_text(message.id, "id", MAX_REQUEST_BYTES),
        messages.checked_parameters(read_parameters(message.parameters), "the request"),
        inputs,
        [
            messages.wanted_output(each.name, read_parameters(each.parameters), True)
            for each in message.outputs
        ],
    )


def read_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if not parameters:
        return {}
    fields = ((key, value, value.WhichOneof("parameter_choice")) for key, value in parameters.items())
    return {key: field and getattr(value, field) for key, value, field in fields}


def for_triton(request: Inference) -> bytes:
    message = service_pb2.ModelInferRequest(
        model_name=request.model, model_version=request.version, id=request.id
    )
    _set_parameters(message.parameters, request.parameters)
    for name, datatype, shape, _, place in request.inputs:
        _set_parameters(message.inputs.add(name=name, datatype=datatype, shape=shape).parameters, place or {})
    for name, parameters, _ in request.outputs:
        _set_parameters(message.outputs.add(name=name).parameters, parameters)
    return _joined(message, admin.RAW_INPUTS, request.inputs)


def write_answer(request: Inference, answer: Answer) -> bytes:
    message = service_pb2.ModelInferResponse(
        model_name=request.model, model_version=answer.version, id=request.id
    )
    for name, datatype, shape, _, _ in answer.outputs:
        message.outputs.add(name=name, datatype=datatype, shape=shape)
    return _joined(message, admin.RAW_OUTPUTS, answer.outputs)


def size_and_model(data: bytes) -> tuple[int, bytes]:
    """Tells most requests apart unparsed: clients write the model's name first, after its length."""
    return len(data), data[: 2 + data[1]] if len(data) > 1 else b""


def shortcut(request: Inference, answer: Answer, sent: bytes, written: bytes) -> shortcuts.Shortcut | None:
    if max(len(sent), len(written)) > shortcuts.LONGEST:
        return None
    rest, raw = admin.cut_raw_contents(memoryview(sent), admin.RAW_INPUTS)
    head = partial(admin.raw_content_head, admin.RAW_INPUTS)
    if len(raw) != len(request.inputs) or sent != rest + b"".join(head(len(each)) + each for each in raw):
        return None
    return shortcuts.learn(request, answer, sent, written, lambda size: len(head(size)))


def _joined(message: Any, field: int, tensors: Iterable[Tensor]) -> bytes:
    parts = [message.SerializeToString()]
    for tensor in tensors:
        if tensor.data is not None:
            parts += admin.raw_content_head(field, len(tensor.data)), tensor.data
    return b"".join(parts)


def _set_parameters(target: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        is_huge = type(value) is int and value >= 2**63
        setattr(target[key], "uint64_param" if is_huge else _PARAMETER_FIELDS[type(value)], value)


def _input(entry: Any, raw: Any) -> Tensor:
    name, datatype = messages.checked_text(entry.name, "the name of an input"), entry.datatype
    shape, owner = messages.checked_layout(name, datatype, entry.shape[:100]), f"input '{name}'"
    has_contents = entry.HasField("contents") and entry.contents.ByteSize()
    if entry.parameters:
        place = messages.place_in(
            messages.checked_parameters(read_parameters(entry.parameters), owner), owner
        )
        if place and not has_contents:
            return Tensor(name, datatype, shape, None, place)
        if place:
            raise malformed(f"{owner} lies in shared memory, so it can have no contents")
    if raw is None:
        return Tensor(name, datatype, shape, _typed_contents(entry, shape))
    if has_contents or (data := next(raw, None)) is None:
        raise malformed(
            "raw_input_contents must have one entry for each input, and none may have contents too"
        )
    messages.check_size(name, datatype, shape, len(data))
    if datatype == "BYTES":
        messages.check_strings(name, shape, data)
    return Tensor(name, datatype, shape, data)


def _typed_contents(entry: Any, shape: tuple[int, ...]) -> Any:
    field = _CONTENTS.get(entry.datatype)
    values = getattr(entry.contents, field) if field else ()
    if len(values) != math.prod(shape) or len(entry.contents.ListFields()) > bool(values):
        where = f"contents.{field} or raw_input_contents" if field else "raw_input_contents"
        raise malformed(f"input '{entry.name}' needs its {math.prod(shape):,} values in {where}")
    if entry.datatype == "BYTES":
        return strings.joined(values)
    return messages.as_numbers(entry.name, entry.datatype, values)
