"""Triton's HTTP API."""

from __future__ import annotations

import base64
import json
from collections.abc import Generator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import common, wording
from amdinfer_client._protocols.base import Call, Protocol, SharedTensor
from amdinfer_client._protocols.connections import Connections, Exchange
from amdinfer_client._protocols.headers import HTTP, joined, key_header
from shm import limits

if TYPE_CHECKING:
    import ssl

_STATUS_NAMES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 413: "INVALID_ARGUMENT"}
_CACHED_HEADS, _CACHED_BYTES = 256, 4096
_RAW = "surrogateescape"
"""Triton's JSON strings hold a tensor's bytes as they are, whether or not those are UTF-8."""
_ROUTES = {
    "ServerLive": ("GET", "/v2/health/live", "live"),
    "ServerReady": ("GET", "/v2/health/ready", "ready"),
    "ServerMetadata": ("GET", "/v2", ""),
    "ModelReady": ("GET", "/v2/models/{name}/ready", "ready"),
    "ModelConfig": ("GET", "/v2/models/{name}/config", "config"),
    "ModelStatistics": ("GET", "/v2/models/stats", ""),
    "LogSettings": ("GET", "/v2/logging", ""),
    "RepositoryIndex": ("POST", "/v2/repository/index", "models"),
    "RepositoryModelLoad": ("POST", "/v2/repository/models/{name}/load", ""),
    "RepositoryModelUnload": ("POST", "/v2/repository/models/{name}/unload", ""),
    **{
        f"{kind}SharedMemory{action}": (verb, f"/v2/{kind.lower()}sharedmemory/{path}", "regions")
        for kind in ("System", "Cuda")
        for action, verb, path in (
            ("Status", "GET", "status"),
            ("Register", "POST", "region/{name}/register"),
            ("Unregister", "POST", "region/{name}/unregister"),
        )
    },
}
"""For each call, its verb, its path, and the field of gRPC's answer that HTTP's whole answer stands for."""
_encode = json.JSONEncoder(
    separators=(",", ":"), default=lambda handle: {"b64": base64.b64encode(handle).decode()}
).encode


@lru_cache(_CACHED_HEADS)
def _in_path(name: str, version: str) -> str:
    return quote(name, safe="") + (f"/versions/{quote(version, safe='')}" if version else "")


class HttpProtocol(Protocol):
    streams_keep_shapes = False

    def __init__(
        self,
        address: str,
        *,
        headers: Mapping[str, str] | None = None,
        parallelism: int = 32,
        api_key: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        parsed = common.parse_address(address)
        self.address = parsed.authority
        self._prefix = parsed.prefix
        host = {"Host": "localhost" if parsed.unix_path else parsed.authority}
        self._headers = joined(HTTP, host, key_header(api_key), headers)
        self._header_lines = _lines(self._headers)
        if parsed.tls and not ssl_context:
            import ssl

            ssl_context = ssl.create_default_context()
        self._connections = Connections(parsed, parallelism, ssl_context)

    def infer(self, call: Call, timeout: float | None) -> dict[str, np.ndarray | SharedTensor]:
        body = _infer_body(call)
        common.check_wire_size(sum(map(len, body)))
        headers = f"{self._lines_for(call)}Inference-Header-Content-Length: {len(body[0])}\r\n"
        path = f"/v2/models/{_in_path(call.model, call.version)}/infer"
        response = self._exchange("POST", path, timeout, body, headers)
        response.waiter = call.waiter
        with response:
            if response.status == 200:
                return _read_outputs(response, call)
            failure = self._failure(response)
        raise failure  # Outside the block, so that the connection is kept.

    def stream(
        self, call: Call, timeout: float | None, later_timeout: float | None
    ) -> Generator[dict[str, np.ndarray], None, None]:
        request: dict[str, Any] = {name: _as_json(np.asarray(array)) for name, array in call.inputs.items()}
        if call.parameters:
            request["parameters"] = dict(call.parameters)
        path = f"/v2/models/{_in_path(call.model, call.version)}/generate_stream"
        body = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode(errors=_RAW)
        with self._exchange("POST", path, timeout, [body], self._lines_for(call)) as response:
            if response.status != 200:
                raise self._failure(response)
            while line := response.readline():
                if line.startswith(b"data:"):
                    event = json.loads(line[len(b"data:") :].decode(errors=_RAW))
                    if isinstance(event.get("error"), str):
                        raise common.status_error("INTERNAL", event["error"])
                    call.answered_version = str(event.get("model_version", ""))
                    yield {name: np.array(values, object).ravel() for name, values in event.items()}
                    response.allow(later_timeout)
                elif not line.startswith((b":", b"\n", b"\r", b"event:", b"id:", b"retry:")):
                    raise ValueError("it is not a stream of events")

    def close(self) -> None:
        self._connections.close()

    def _lines_for(self, call: Call) -> str:
        return _lines(joined(HTTP, self._headers, call.headers)) if call.headers else self._header_lines

    def _exchange(
        self,
        method: str,
        path: str,
        timeout: float | None,
        body: Sequence[bytes | memoryview] = (),
        lines: str = "",
    ) -> Exchange:
        length = f"Content-Length: {sum(map(len, body))}"
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{lines or self._header_lines}{length}\r\n\r\n"
        return Exchange(self._connections, [head.encode(), *body], timeout)

    def _ask(self, method: str, timeout: float | None, **fields: Any) -> dict[str, Any]:
        verb, path, field = _ROUTES[method]
        name = _in_path(fields.pop("name", "") or fields.pop("model_name", ""), fields.pop("version", ""))
        body = [_encode(fields).encode()] if fields else []
        with self._exchange(verb, path.format(name=name), timeout, body) as response:
            if field in ("live", "ready") and response.status not in (401, 403):
                response.read()
                return {field: response.status == 200}
            if response.status == 200:
                answer = json.loads(response.read() or b"{}")
                return {field: answer} if field else {**answer}
            failure = self._failure(response)
        raise failure

    def _failure(self, response: Exchange) -> errors.BadStatus:
        text = response.read().decode(errors="replace")
        try:
            if text.startswith("data:"):  # A stream's first error is a 400, whoever is at fault.
                return common.status_error("INTERNAL", json.loads(text.removeprefix("data:"))["error"])
            message = str(json.loads(text)["error"])
        except common.GARBLED:
            message = f"HTTP {response.status} from {self.address}: {text[:200].strip()}"
            if response.status in (502, 503, 504):  # A proxy says so after its server has run the call, too.
                return common.unreachable(self.address, message, not wording.NEVER_SENT.match(text))
        return common.status_error(_STATUS_NAMES.get(response.status, "INTERNAL"), message)


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


def _infer_body(call: Call) -> list[bytes | memoryview]:
    body: list[bytes | memoryview] = [b""]
    inputs: list[Any] = []
    for name, tensor in call.inputs.items():
        if isinstance(tensor, SharedTensor):
            inputs.append((name, tensor.dtype, tensor.shape, tensor))
        else:
            body.append(raw := common.raw_bytes(tensor))
            inputs.append((name, tensor.dtype, tensor.shape, len(raw)))
    text = _encode_tensors(tuple(inputs), call.asked_outputs())
    if call.request_id:
        text += f',"id":{_encode(call.request_id)}'
    text += ',"parameters":{"binary_data_output":true'
    for key, value in (call.parameters or {}).items():
        text += f",{_encode(key)}:{_encode(value)}"
    body[0] = (text + "}}").encode()
    return body


@lru_cache(_CACHED_HEADS)
def _encode_tensors(inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> str:
    """A JSON object, left open. An input ends in its place, or the number of its bytes."""
    request = {
        "inputs": [
            {
                "name": name,
                "datatype": common.triton_type(dtype),
                "shape": shape,
                "parameters": {"binary_data_size": at} if type(at) is int else common.shared_parameters(at),
            }
            for name, dtype, shape, at in inputs
        ]
    }
    if outputs:
        request["outputs"] = [
            {
                "name": name,
                "parameters": {
                    "binary_data": not isinstance(asked, SharedTensor),
                    **common.output_parameters(asked),
                },
            }
            for name, asked in outputs
        ]
    return _encode(request).removesuffix("}")


def _read_outputs(response: Exchange, call: Call) -> dict[str, np.ndarray | SharedTensor]:
    head_size = response.headers.get(b"inference-header-content-length")
    head = bytes(response.read(int(head_size) if head_size else None))
    call.answered_version, described = (_describe_cached if len(head) < _CACHED_BYTES else _describe)(head)
    most = min(int(response.headers.get(b"content-length", limits.MAX_WIRE_BYTES)), limits.MAX_TENSOR_BYTES)
    outputs: dict[str, np.ndarray | SharedTensor] = {}
    for name, datatype, shape, size in described:
        if place := call.shared_outputs.get(name):
            outputs[name] = common.placed(place, datatype, shape)
            continue
        if size > most:
            raise ValueError(f"'{name}' is longer than the answer")
        raw = np.empty(size, np.uint8)
        response.readinto(raw.data)
        outputs[name] = raw if call.opaque_output else common.from_raw(datatype, shape, raw)
    response.read()
    return outputs


def _describe(head: bytes) -> tuple[str, list[tuple[Any, ...]]]:
    answer = json.loads(head.decode())
    return str(answer.get("model_version", "")), [
        (out["name"], out["datatype"], out["shape"], out.get("parameters", {}).get("binary_data_size", 0))
        for out in answer["outputs"]
    ]


_describe_cached = lru_cache(_CACHED_HEADS)(_describe)


def _as_json(array: np.ndarray) -> list[Any]:
    items = array.ravel().tolist()
    return [item.decode(errors=_RAW) if isinstance(item, bytes) else item for item in items]
