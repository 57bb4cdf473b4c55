"""Triton's HTTP API."""

from __future__ import annotations

import base64
import http.client
import json
import ssl
from collections.abc import Generator, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import common
from amdinfer_client._protocols.base import Call, Protocol, SharedTensor
from amdinfer_client._protocols.connections import Connections, header_lines
from shm import limits

_STATUS_NAMES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 413: "INVALID_ARGUMENT"}
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _model_path(model: str, version: str = "") -> str:
    path = f"/v2/models/{quote(model, safe='')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


def _region_path(name: str, cuda: bool) -> str:
    return f"/v2/{'cuda' if cuda else 'system'}sharedmemory/region/{quote(name, safe='')}"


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
        self._headers = common.checked_headers(headers, common.default_api_key(api_key))
        self._header_lines = header_lines(self._headers)
        self._connections = Connections(parsed, parallelism, ssl_context)

    def server_live(self, timeout: float | None) -> bool:
        return self._is_up("/v2/health/live", timeout)

    def server_ready(self, timeout: float | None) -> bool:
        return self._is_up("/v2/health/ready", timeout)

    def server_metadata(self, timeout: float | None) -> dict[str, Any]:
        return self._call("/v2", timeout)

    def model_ready(self, model: str, version: str, timeout: float | None) -> bool:
        return bool(model) and self._is_up(f"{_model_path(model, version)}/ready", timeout)

    def model_config(self, model: str, version: str, timeout: float | None) -> dict[str, Any]:
        return self._call(f"{_model_path(model, version)}/config", timeout)

    def loaded_models(self, timeout: float | None) -> list[str]:
        statistics = self._call("/v2/models/stats", timeout)["model_stats"]
        return list(dict.fromkeys(model["name"] for model in statistics))

    def repository_index(self, timeout: float | None) -> list[dict[str, Any]]:
        return self._call("/v2/repository/index", timeout, {})

    def load_model(self, model: str, timeout: float | None) -> None:
        self._call(f"/v2/repository/models/{quote(model, safe='')}/load", timeout, {})

    def unload_model(self, model: str, timeout: float | None) -> None:
        self._call(f"/v2/repository/models/{quote(model, safe='')}/unload", timeout, {})

    def register_host_region(self, name: str, key: str, size: int, timeout: float | None) -> None:
        body = {"key": key, "offset": 0, "byte_size": size}
        self._call(f"{_region_path(name, cuda=False)}/register", timeout, body)

    def register_cuda_region(
        self, name: str, handle: bytes, device: int, size: int, timeout: float | None
    ) -> None:
        body = {
            "raw_handle": {"b64": base64.b64encode(handle).decode()},
            "device_id": device,
            "byte_size": size,
        }
        self._call(f"{_region_path(name, cuda=True)}/register", timeout, body)

    def registered_regions(self, cuda: bool, timeout: float | None) -> list[str]:
        regions = self._call(f"/v2/{'cuda' if cuda else 'system'}sharedmemory/status", timeout)
        return [region["name"] for region in regions]

    def unregister_region(self, name: str, cuda: bool, timeout: float | None) -> None:
        self._call(f"{_region_path(name, cuda)}/unregister", timeout, {})

    def infer(self, call: Call, timeout: float | None) -> dict[str, np.ndarray | SharedTensor]:
        body = _infer_body(call)
        common.check_wire_size(sum(map(len, body)))
        headers = f"{self._lines_for(call)}Inference-Header-Content-Length: {len(body[0])}\r\n"
        path = f"{_model_path(call.model, call.version)}/infer"
        with self._connections.exchange("POST", path, headers, body, timeout) as response:
            if response.status == 200:
                return _read_outputs(response, call)
            failure = self._failure(response)
        raise failure

    def stream(
        self, call: Call, timeout: float | None, later_timeout: float | None
    ) -> Generator[dict[str, np.ndarray], None, None]:
        request: dict[str, Any] = {name: _as_json(np.asarray(array)) for name, array in call.inputs.items()}
        if call.parameters:
            request["parameters"] = dict(call.parameters)
        path = f"{_model_path(call.model, call.version)}/generate_stream"
        body = [_encode(request).encode()]
        failure = None
        with self._connections.exchange("POST", path, self._lines_for(call), body, later_timeout) as response:
            if response.status != 200:
                failure = self._failure(response)
            while failure is None and (line := response.readline()):
                if not line.startswith(b"data:"):
                    continue
                event = json.loads(line[len(b"data:") :])
                if isinstance(event.get("error"), str):
                    failure = common.status_error("INTERNAL", event["error"])
                else:
                    call.answered_version = str(event.get("model_version", ""))
                    yield {name: np.array(values, object).ravel() for name, values in event.items()}
        if failure:
            raise failure

    def close(self) -> None:
        self._connections.close()

    def _lines_for(self, call: Call) -> str:
        if not call.headers:
            return self._header_lines
        return header_lines(self._headers | common.checked_headers(call.headers))

    def _is_up(self, path: str, timeout: float | None) -> bool:
        with self._connections.exchange("GET", path, self._header_lines, (), timeout) as response:
            if response.status not in (401, 403):
                response.read()
                return response.status == 200
            failure = self._failure(response)
        raise failure

    def _call(self, path: str, timeout: float | None, request: Mapping[str, Any] | None = None) -> Any:
        method, body = ("GET" if request is None else "POST"), [_encode(request).encode()] if request else []
        with self._connections.exchange(method, path, self._header_lines, body, timeout) as response:
            if response.status != 200:
                failure = self._failure(response)
            else:
                try:
                    return json.loads(response.read() or b"null")
                except ValueError:
                    failure = errors.BadStatus(
                        f"{self.address} did not answer as Triton does; check the port"
                    )
        raise failure

    def _failure(self, response: http.client.HTTPResponse) -> errors.BadStatus:
        text = response.read().decode(errors="replace")
        try:
            message = str(json.loads(text)["error"])
        except (ValueError, KeyError, TypeError):
            message = f"HTTP {response.status} {response.reason} from {self.address}: {text[:200].strip()}"
            if response.status in (502, 503, 504):  # A proxy whose server has gone.
                return common.unreachable(self.address, message, may_have_run=response.status != 503)
        return common.status_error(_STATUS_NAMES.get(response.status, "INTERNAL"), message)


def _infer_body(call: Call) -> list[bytes | memoryview]:
    body: list[bytes | memoryview] = [b""]
    inputs = []
    for name, tensor in call.inputs.items():
        if isinstance(tensor, SharedTensor):
            parameters = common.shared_parameters(tensor)
        else:
            body.append(common.raw_bytes(tensor))
            parameters = {"binary_data_size": len(body[-1])}
        datatype = common.triton_type(tensor.dtype)
        inputs.append({"name": name, "datatype": datatype, "shape": tensor.shape, "parameters": parameters})
    request: dict[str, Any] = {"inputs": inputs, "parameters": {"binary_data_output": True}}
    if call.parameters:
        request["parameters"].update(call.parameters)
    if call.request_id:
        request["id"] = call.request_id
    if call.opaque_output:
        request["outputs"] = [{"name": call.opaque_output, "parameters": {"binary_data": True}}]
    elif call.shared_outputs:
        request["outputs"] = [
            {"name": name, "parameters": common.shared_parameters(place) if place else {"binary_data": True}}
            for name, place in call.shared_outputs.items()
        ]
    body[0] = _encode(request).encode()
    return body


def _read_outputs(response: http.client.HTTPResponse, call: Call) -> dict[str, np.ndarray | SharedTensor]:
    try:
        return _read_tensors(response, call)
    except common.GARBLED as error:
        raise common.garbled(error) from None


def _read_tensors(response: http.client.HTTPResponse, call: Call) -> dict[str, np.ndarray | SharedTensor]:
    head_size = response.headers.get("inference-header-content-length")
    head = response.read(int(head_size) if head_size else None)
    if head_size and len(head) < int(head_size):
        raise http.client.IncompleteRead(head)
    outputs: dict[str, np.ndarray | SharedTensor] = {}
    answer = json.loads(head)
    call.answered_version = answer.get("model_version", "")
    for output in answer.get("outputs", ()):
        name, datatype, shape = output["name"], output["datatype"], tuple(output["shape"])
        if place := call.shared_outputs.get(name):
            outputs[name] = place._replace(dtype=common.numpy_type(datatype), shape=shape)
            continue
        size = output.get("parameters", {}).get("binary_data_size", 0)
        if size > (limits.MAX_WIRE_BYTES if response.length is None else response.length):
            raise ValueError(f"'{name}' is longer than the answer")
        raw = np.empty(size, np.uint8)
        if raw.size and response.readinto(raw.data) < raw.size:
            raise http.client.IncompleteRead(b"")
        outputs[name] = raw if call.opaque_output else common.from_raw(datatype, shape, raw)
    response.read()
    return outputs


def _as_json(array: np.ndarray) -> list[Any]:
    return [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
