"""What a stranger sends to the HTTP port: refused, or written anew as a request that reads the same."""

import contextlib
import gzip
import socket

from amdinfer_server.gateway.kserve import json_bodies
from amdinfer_server.gateway.kserve.budget import Budget, Charge
from amdinfer_server.gateway.kserve.faults import CallerLeft, Fault
from amdinfer_server.gateway.kserve.messages import Answer
from amdinfer_server.gateway.kserve.replies import chosen_encoding
from amdinfer_server.gateway.kserve.settings import Limits
from amdinfer_server.gateway.kserve.wire import InMemory, Wire

_JSON = (
    b'{"id": "a", "parameters": {"priority": 1, "rate": 0.5}, "inputs": ['
    b'{"name": "x", "datatype": "FP16", "shape": [2, 1], "data": [[1e9], [NaN]]}, '
    b'{"name": "t", "datatype": "BYTES", "shape": [1], "data": ["\xff\\u00e9"]}, '
    b'{"name": "b", "datatype": "UINT8", "shape": [1], "data": [255]}], '
    b'"outputs": [{"name": "x", "parameters": {"binary_data": true, "classification": 2}}]}'
)
_BINARY = (
    b'{"inputs": [{"name": "t", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}}, '
    b'{"name": "s", "datatype": "BF16", "shape": [0], '
    b'"parameters": {"shared_memory_region": "r", "shared_memory_byte_size": 0}}]}'
)


def _post(body, lines=b""):
    return b"POST /v2 HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (lines, len(body), body)


SEEDS = [
    _JSON,
    _BINARY + b"\2\0\0\0hi",
    b'{"x": [1, "a"], "key": "/r", "byte_size": 8, "parameters": {"a": true}}',
    _post(_JSON, b"Accept-Encoding: gzip;q=0.5\r\nExpect: 100-continue\r\n") * 2,
    _post(gzip.compress(_JSON, mtime=0), b"Content-Encoding: gzip\r\n"),
    b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x;a=b\r\n%b\r\n0\r\nA: b\r\n\r\n"
    % (len(_JSON), _JSON),
]


def check(data):
    with contextlib.suppress(Fault):
        _check_body(InMemory(bytearray(data)), data.rfind(b"}") + 1)
    for rewrite in (json_bodies.for_generate, lambda given: json_bodies.for_region(given, len(data) % 2)):
        with contextlib.suppress(Fault):
            rewrite(json_bodies.parse_object(data, ""))
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.suppress(Fault, CallerLeft):
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        wire = Wire(ours, Limits())
        while True:
            head = wire.read_head()
            chosen_encoding(head.headers.get("accept-encoding", ""))
            source = wire.body(head, _charge(), 1 << 20)
            _check_body(source, source.left)
            if wire.left:
                break


def _charge():
    return Charge(Budget(1 << 26))


def _check_body(source, json_bytes):
    request, header = json_bodies.read_request(source, json_bytes, "m", "", _charge())
    assert source.left == 0
    parts = json_bodies.for_triton(request)
    again, _ = json_bodies.read_request(InMemory(bytearray().join(parts)), len(parts[0]), "m", "", _charge())
    assert _plain(again) == _plain(request)
    text = json_bodies.write_answer(request, header, Answer("1", request.inputs), "null", _charge())[0]
    assert len(json_bodies.parse_object(text, "")["outputs"]) == len(request.inputs)


def _plain(request):
    inputs = [(*each[:3], None if each.data is None else bytes(each.data)) for each in request.inputs]
    return request.id, repr(request.parameters), inputs, [each[:2] for each in request.outputs]
