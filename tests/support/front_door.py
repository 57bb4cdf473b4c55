"""Plain callers for the tests of the gateway, which can say anything that a stranger might."""

import contextlib
import http.client
import json
import socket
import time
from typing import NamedTuple

import grpc
import numpy as np
import psutil
from tritonclient.grpc import service_pb2, service_pb2_grpc

from amdinfer_server.gateway.kserve.shortcuts import LEARN_EVERY


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(
            self.body[: int(self.headers.get("inference-header-content-length", len(self.body)))]
        )

    @property
    def error(self):
        return self.json["error"]


def call(address, path, body=None, headers=None, method=None, context=None):
    if isinstance(body, dict | list):
        body = json.dumps(body).encode()
    kind, more = (
        (http.client.HTTPSConnection, {"context": context}) if context else (http.client.HTTPConnection, {})
    )
    with contextlib.closing(kind(address, timeout=60, **more)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return _read(connection.getresponse())


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), 30)


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return _read(response)


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_PEEK) == b""
    except ConnectionError:
        return True


def floats(values, **more):
    """A JSON request with the one input `x`."""
    values = np.asarray(values, np.float32)
    return {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": values.shape, "data": values.tolist()}],
        **more,
    }


def binary(values, **parameters):
    """The same as a binary body, and its headers."""
    entry = {"name": "x", "datatype": "FP32", "shape": values.shape}
    entry["parameters"] = {"binary_data_size": values.nbytes}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True, **parameters}}).encode()
    return head + values.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


def head_for(path, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\nHost: test\r\n{lines}\r\n".encode()


class Repeater(contextlib.AbstractContextManager):
    """Sends binary requests on one connection."""

    def __init__(self, address, model, headers=None, **parameters):
        self.connection = connect(address)
        self._path, self._headers, self._parameters = f"/v2/models/{model}/infer", headers or {}, parameters

    def __exit__(self, *_):
        self.connection.close()

    def request(self, values):
        body, headers = binary(np.asarray(values, "f4"), **self._parameters)
        return head_for(self._path, self._headers | headers | {"Content-Length": len(body)}) + body

    def call(self, values):
        self.connection.sendall(self.request(values))
        return answer_on(self.connection)

    def start(self, values):
        self.connection.sendall(self.request(values))
        return self._outputs

    def _outputs(self):
        answer = answer_on(self.connection)
        size = answer.headers.get("inference-header-content-length")
        return answer.body[int(size) :] if size else None


def warm_up(repeater):
    """After this its requests of one value take a shortcut, whose lanes open in the background."""
    for _ in range(3):
        for _ in range(LEARN_EVERY):
            assert repeater.start([1])()
        time.sleep(0.01)
    return repeater


def grpc_floats(model, values):
    values = np.asarray(values, np.float32)
    entry = {"name": "x", "datatype": "FP32", "shape": values.shape}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[entry], raw_input_contents=[values.tobytes()]
    )


@contextlib.contextmanager
def grpc_stub(address, credentials=None):
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    secure = credentials and grpc.secure_channel(address, credentials, options)
    with secure or grpc.insecure_channel(address, options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def outcome(method, request, **more):
    """The reply of a gRPC call, or its code and its details."""
    try:
        return method(request, timeout=60, **more)
    except grpc.RpcError as error:
        return error.code().name, error.details()


def gateways(server):
    found = []
    for child in psutil.Process(server.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("amdinfer-gateway" in child.cmdline())
    return found


def _read(response):
    return Answer(
        response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()
    )
