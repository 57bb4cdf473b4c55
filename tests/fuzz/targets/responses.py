"""A server's answers: gRPC's, cut as protobuf would read them, and HTTP's. A bad one is a BadStatus."""

import contextlib
import json
import socket
from types import SimpleNamespace

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferResponse

from amdinfer_client._errors import BadStatus
from amdinfer_client._protocols import grpc_messages
from amdinfer_client._protocols.base import Call
from amdinfer_client._protocols.common import parse_address
from amdinfer_client._protocols.connections import Exchange
from amdinfer_client._protocols.http import _read_outputs

CALL = Call("model", {})
OUTPUTS = [{"name": "y", "datatype": "FP32", "shape": [2]}, {"name": "t", "datatype": "BYTES", "shape": [1]}]
CONTENTS = [bytes(8), b"\2\0\0\0hi"]
LONG_ID = ModelInferResponse(id="x" * 70_000).SerializeToString()  # Only long messages are cut.
HEAD = json.dumps(
    {
        "outputs": [
            {**output, "parameters": {"binary_data_size": len(raw)}}
            for output, raw in zip(OUTPUTS, CONTENTS, strict=True)
        ]
    }
).encode()
BODY = HEAD + b"".join(CONTENTS)
SEEDS = [
    b"\0"
    + ModelInferResponse(model_name="m", outputs=OUTPUTS, raw_output_contents=CONTENTS).SerializeToString(),
    b"\1Content-Length: %d\r\nInference-Header-Content-Length: %d\r\n\r\n" % (len(BODY), len(HEAD)) + BODY,
    b"\1Inference-Header-Content-Length: %d\r\n\r\n" % len(HEAD) + BODY,
]


def check(data):
    (_check_http if sum(data[:1]) % 2 else _check_grpc)(data[1:])


def _check_grpc(message):
    uncut, cut = _decoded(message), _decoded(LONG_ID + message)
    with contextlib.suppress(DecodeError):
        ModelInferResponse.FromString(message)
        assert cut == uncut


def _decoded(message):
    try:
        outputs = grpc_messages.decode_response(message, CALL)
    except BadStatus:
        return None
    return {
        name: (a.dtype, a.shape, list(a.flat) if a.dtype.hasobject else a.tobytes())
        for name, a in outputs.items()
    }


def _check_http(rest):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"HTTP/1.1 200 OK\r\n" + rest[:100_000])
        theirs.shutdown(socket.SHUT_WR)
        pool = SimpleNamespace(take=lambda *_: ours, give_back=lambda _: None, address=parse_address("a:1"))
        with contextlib.suppress(BadStatus), Exchange(pool, [b"request"], None) as response:
            _read_outputs(response, CALL)
