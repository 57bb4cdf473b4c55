"""Garbled answers and addresses give the client's own errors."""

import pytest
from tritonclient.grpc.service_pb2 import ModelInferResponse

from amdinfer_client import _errors
from amdinfer_client._protocols import common, grpc_messages
from amdinfer_client._protocols.base import Call, SharedTensor
from amdinfer_client._protocols.grpc import GrpcProtocol
from amdinfer_client._protocols.http import HttpProtocol
from tests.support.scripted import http_answer, scripted_grpc, scripted_http

CALL = Call("m", {}, shared_outputs={"placed": SharedTensor("region", 0, 8)})
METHODS = [
    lambda protocol: protocol.server_metadata(10),
    lambda protocol: protocol.model_config("m", "", 10),
    lambda protocol: protocol.loaded_versions(10),
    lambda protocol: protocol.repository_index(10),
    lambda protocol: protocol.registered_regions(False, 10),
    lambda protocol: protocol.infer(CALL, 10),
    lambda protocol: list(protocol.stream(CALL, 10, 10)),
]


def answer(datatype, shape, raw):
    outputs = [{"name": "y", "datatype": datatype, "shape": shape}]
    return ModelInferResponse(outputs=outputs, raw_output_contents=[raw]).SerializeToString()


@pytest.mark.parametrize(
    "message",
    [
        answer("FP32", [2], bytes(7)),
        answer("FP32", [2], bytes(12)),
        answer("FP32", [-1], bytes(8)),
        answer("BYTES", [2**40], bytes(8)),
        answer("BYTES", [1], b"\x09\0\0\0short"),
        answer("UINT8", [70_000], bytes(70_000))[:-1],
        answer("UINT8", [70_000], bytes(70_000)) + b"\x32\x80",
        b"\xff",
    ],
    ids=["short", "long", "negative", "huge", "string", "cut content", "cut length", "no protobuf"],
)
def test_a_garbled_answer_is_a_bad_status(message):
    with pytest.raises(_errors.BadStatus, match="not one of Triton's"):
        grpc_messages.decode_response(message, Call("model", {}))


@pytest.mark.parametrize("text", ["a..b:80", "a\x01b:80", f"{'a' * 64}:80", "unix:/a\0b"])
def test_an_address_that_the_system_would_choke_on_is_refused(text):
    with pytest.raises(_errors.InvalidArgumentError, match="is not a server address"):
        common.parse_address(text)


@pytest.mark.parametrize(
    "body",
    [
        b"<html>Sign in</html>",
        b"\xff\xfe\xfd",
        b"null",
        b"[1]",
        b"[" * 100_000,
        b"data: {",
        b"data: [1]\n\n",
        b'{"name": "m", "version": 1, "input": [{}], "model_stats": [{}], "outputs": [{}]}',
        b'{"model_stats": 1, "outputs": [{"name": "placed", "datatype": "FP32", "shape": ["a"]}]}',
    ],
    ids=lambda body: repr(body[:20]),
)
def test_no_method_lets_a_garbled_http_answer_escape(body):
    with scripted_http(http_answer(body, head="Connection: close\r\n")) as (address, _):
        for method in METHODS:
            with pytest.raises(_errors.BadStatus, match="not one of Triton's"):
                method(HttpProtocol(address))


def test_no_method_lets_a_garbled_grpc_answer_escape():
    with scripted_grpc(lambda *_: b"\xff") as address:
        for method in METHODS:
            with pytest.raises(_errors.BadStatus):
                method(GrpcProtocol(address))
    with scripted_grpc(lambda *_: b"") as address:
        for method in METHODS[:2]:
            with pytest.raises(_errors.BadStatus, match="not one of Triton's"):
                method(GrpcProtocol(address))
