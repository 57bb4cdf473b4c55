"""Garbled answers and addresses give the client's own errors."""

import pytest
from tritonclient.grpc.service_pb2 import ModelInferResponse

from amdinfer_client import _errors
from amdinfer_client._protocols import common, grpc_messages
from amdinfer_client._protocols.base import Call


def answer(datatype, shape, raw):
    outputs = [{"name": "y", "datatype": datatype, "shape": shape}]
    return ModelInferResponse(outputs=outputs, raw_output_contents=[raw]).SerializeToString()


@pytest.mark.parametrize(
    "message",
    [
        answer("FP32", [2], bytes(7)),
        answer("FP32", [-1], bytes(8)),
        answer("BYTES", [2**40], bytes(8)),
        answer("BYTES", [1], b"\x09\0\0\0short"),
        answer("UINT8", [70_000], bytes(70_000))[:-1],
        answer("UINT8", [70_000], bytes(70_000)) + b"\x32\x80",
        b"\xff",
    ],
    ids=["short", "negative", "huge", "string", "cut content", "cut length", "no protobuf"],
)
def test_a_garbled_answer_is_a_bad_status(message):
    with pytest.raises(_errors.BadStatus, match="not one of Triton's"):
        grpc_messages.decode_response(message, Call("model", {}))


@pytest.mark.parametrize("text", ["a..b:80", "a\x01b:80", f"{'a' * 64}:80", "unix:/a\0b"])
def test_an_address_that_the_system_would_choke_on_is_refused(text):
    with pytest.raises(_errors.InvalidArgumentError, match="is not a server address"):
        common.parse_address(text)
