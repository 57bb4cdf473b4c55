"""The fastest client that each server allows. A caller is made, and then used, on one thread."""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import re
import socket
import sys
import threading
import uuid
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

import shm
from amdinfer_client import GrpcClient, HttpClient
from benchmarks.peers.environments import PeerError, environment
from benchmarks.peers.servers.model import HOST, NAME, TIMEOUT_SECONDS, Arrays, Plan, as_bytes, open_session
from benchmarks.peers.servers.on_iceoryx2 import open_service
from benchmarks.peers.servers.ping_pong import address as ping_pong_address
from benchmarks.peers.workloads import Workload

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Caller(NamedTuple):
    inputs: Arrays
    """Changed in place between calls."""
    call: Callable[[], np.ndarray]


def in_process(plan: Plan, workload: Workload) -> Caller:
    """The limit: input and output are bound once, and ONNX Runtime's threads may spin between runs."""
    session, cores = _shared_session(plan)
    inputs, output = workload.new_inputs(), np.empty(workload.shape(plan.output), plan.output.dtype)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    binding.bind_output(plan.output.name, "cpu", 0, output.dtype, output.shape, output.ctypes.data)

    def call() -> np.ndarray:
        with cores:
            session.run_with_iobinding(binding)
        return output

    return Caller(inputs, call)


@cache
def _shared_session(plan: Plan) -> tuple[Any, contextlib.AbstractContextManager[Any]]:
    # More runs at once than cores would only evict each other's data.
    cores = threading.Semaphore(plan.workers) if plan.workers > 1 else contextlib.nullcontext()
    return open_session(plan, spin=True), cores


def ours(
    transport: str, plan: Plan, workload: Workload, *, shared: bool = False, grpc: bool = False
) -> Caller:
    client, name = _our_client(plan, grpc), plan.output.name
    inputs = workload.new_inputs(shm.empty if shared else np.empty)

    def call() -> np.ndarray:
        # A transport that is named is used or refused, never replaced.
        return client.infer(NAME, inputs, transport)[name]

    return Caller(inputs, call)


@cache
def _our_client(plan: Plan, grpc: bool) -> GrpcClient | HttpClient:
    return GrpcClient(f"{HOST}:{plan.grpc_port}") if grpc else HttpClient(f"{HOST}:{plan.http_port}")


def triton_http(plan: Plan, workload: Workload) -> Caller:
    return _triton_wire(tritonclient.http, _triton_http_client(plan), plan, workload)


def triton_grpc(plan: Plan, workload: Workload) -> Caller:
    client = tritonclient.grpc.InferenceServerClient(f"{HOST}:{plan.grpc_port}")
    return _triton_wire(tritonclient.grpc, client, plan, workload)


def _triton_http_client(plan: Plan) -> Any:
    return tritonclient.http.InferenceServerClient(
        f"{HOST}:{plan.http_port}", network_timeout=TIMEOUT_SECONDS
    )


def _triton_wire(protocol: ModuleType, client: Any, plan: Plan, workload: Workload) -> Caller:
    inputs = workload.new_inputs()
    tensors = _triton_inputs(protocol, inputs)

    def call() -> np.ndarray:
        for tensor, array in zip(tensors, inputs.values(), strict=True):
            tensor.set_data_from_numpy(array)
        return client.infer(NAME, tensors).as_numpy(plan.output.name)

    return Caller(inputs, call)


def _triton_inputs(protocol: ModuleType, inputs: Arrays) -> list[Any]:
    return [
        protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        for name, array in inputs.items()
    ]


def triton_shared_memory(plan: Plan, workload: Workload) -> Caller:
    """As on our lane, the inputs already lie in shared memory and the answer is read where it lands."""
    client, regions = _triton_http_client(plan), []

    def allocate(shape: tuple[int, ...], dtype: str) -> np.ndarray:
        name, nbytes = f"peer-{uuid.uuid4().hex}", int(np.prod(shape)) * np.dtype(dtype).itemsize
        with open(f"/dev/shm/{name}", "xb+") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, nbytes)
                client.register_system_shared_memory(name, f"/{name}", nbytes)
            finally:
                os.unlink(file.name)
            regions.append((name, nbytes))
            return np.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype).reshape(shape)

    inputs, output = workload.new_inputs(allocate), allocate(workload.shape(plan.output), plan.output.dtype)
    tensors = _triton_inputs(tritonclient.http, inputs)
    wanted = [tritonclient.http.InferRequestedOutput(plan.output.name)]
    for tensor, region in zip(tensors + wanted, regions, strict=True):
        tensor.set_shared_memory(*region)

    def call() -> np.ndarray:
        client.infer(NAME, tensors, outputs=wanted)
        return output

    return Caller(inputs, call)


def release_triton_shared_memory(plan: Plan) -> None:
    with _triton_http_client(plan) as client:
        client.unregister_system_shared_memory()


def tcp_echo(plan: Plan, workload: Workload) -> Caller:
    inputs, connection = workload.new_inputs(), _connect(plan)
    (sent,) = inputs.values()
    output = np.empty_like(sent)
    connection.sendall(str(sent.nbytes).encode())
    connection.recv(1)

    def call() -> np.ndarray:
        connection.sendall(as_bytes(sent))
        connection.recv_into(as_bytes(output), 0, socket.MSG_WAITALL)
        return output

    return Caller(inputs, call)


def ping_pong(plan: Plan, workload: Workload) -> Caller:
    inputs, connection = workload.new_inputs(), socket.socket(socket.AF_UNIX)
    connection.connect(ping_pong_address(plan))
    output = np.empty_like(inputs["x"])
    sent, received = as_bytes(inputs["x"]), as_bytes(output)

    def call() -> np.ndarray:
        connection.send(sent)
        connection.recv_into(received)
        return output

    return Caller(inputs, call)


def iceoryx2(plan: Plan, workload: Workload) -> Caller:
    sys.path += map(str, environment("iceoryx2").glob("lib/python*/site-packages"))
    inputs, client = workload.new_inputs(), open_service(plan).client_builder().create()
    sent, output = ctypes.c_uint32.from_buffer(inputs["x"]), np.empty_like(inputs["x"])

    def call() -> np.ndarray:
        pending = client.send_copy(sent)
        while (response := pending.receive()) is None:
            pass
        output[0, 0] = response.payload().contents.value
        return output

    return Caller(inputs, call)


def bare_kserve(plan: Plan, workload: Workload) -> Caller:
    """The same minimal client, with KServe's JSON before the bytes."""
    described = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(array.dtype),
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in workload.new_inputs().items()
    ]
    text = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}})
    return bare_http(plan, workload, f"/v2/models/{NAME}/infer", text)


def bare_http(plan: Plan, workload: Workload, path: str = "/inference", text: str = "") -> Caller:
    """For servers with no client of their own: a kept-alive socket that copies nothing and parses little.

    Any HTTP library would add more than mosec takes to answer.
    """
    inputs, output = workload.new_inputs(), np.empty(workload.shape(plan.output), plan.output.dtype)
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/octet-stream\r\n"
        + f"Inference-Header-Content-Length: {len(text)}\r\n" * bool(text)
        + f"Content-Length: {len(text) + sum(array.nbytes for array in inputs.values())}\r\n\r\n{text}"
    )
    parts, body = [head.encode(), *map(as_bytes, inputs.values())], as_bytes(output)
    connection = _connect(plan)

    def call() -> np.ndarray:
        nonlocal connection
        try:
            return exchange()
        except ConnectionError:  # Uvicorn closes a connection that idles while the others take their turns.
            connection.close()
            connection = _connect(plan)
            return exchange()

    def exchange() -> np.ndarray:
        connection.sendmsg(parts)
        received = b""
        while b"\r\n\r\n" not in received:
            if not (more := connection.recv(4096)):
                raise ConnectionResetError("the server closed the connection")
            received += more
        reply, _, start = received.partition(b"\r\n\r\n")
        length = _CONTENT_LENGTH.search(reply)
        if reply[9:12] != b"200" or not length or int(length[1]) < len(body):
            raise PeerError(f"the server answered {received[:300]!r}")
        if len(start) < (skipped := int(length[1]) - len(body)):  # KServe's JSON.
            start += connection.recv(skipped - len(start), socket.MSG_WAITALL)
        start = start[skipped:]
        body[: len(start)] = start
        rest = body[len(start) :]
        if rest and connection.recv_into(rest, 0, socket.MSG_WAITALL) != len(rest):
            raise ConnectionResetError("the server closed the connection")
        return output

    return Caller(inputs, call)


def _connect(plan: Plan) -> socket.socket:
    # A blocking socket sends it all in one call. The driver notices a server that hangs.
    connection = socket.create_connection((HOST, plan.http_port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
