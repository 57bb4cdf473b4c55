"""Hides the differences between tritonclient's HTTP and gRPC clients."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shm.protocol.reserved import HIDDEN_TENSORS
from shm.tensors.model_config import usual_rows
from shm.wrappers.buffer import Buffer

CONTROL_TIMEOUT = 60.0
_UNANSWERED = ("StatusCode.DEADLINE_EXCEEDED", "StatusCode.UNAVAILABLE", "StatusCode.CANCELLED")


@dataclass(frozen=True)
class DeclaredTensor:
    name: str
    datatype: str
    shape: tuple[int, ...]
    """With the batch axis."""


@dataclass(frozen=True)
class ModelInfo:
    inputs: tuple[DeclaredTensor, ...]
    outputs: tuple[DeclaredTensor, ...]
    max_batch_size: int
    usual_rows: int


class TritonClient:
    def __init__(self, client: Any) -> None:
        # Whoever made the client has imported its module, so the other one need not be installed.
        for protocol in ("grpc", "http"):
            module = sys.modules.get(f"tritonclient.{protocol}")
            if module is not None and isinstance(client, module.InferenceServerClient):
                self.raw, self.module, self._is_grpc = client, module, protocol == "grpc"
                self.error: Any = module.InferenceServerException
                return
        raise TypeError(
            "the client must be an InferenceServerClient of tritonclient.grpc or tritonclient.http "
            f"(not of their aio modules), but it is a {type(client).__module__}.{type(client).__qualname__}"
        )

    def deadline(self, seconds: float | None) -> dict[str, float | None]:
        """Options for a call. The HTTP client has only the `network_timeout` that it was made with."""
        return {"client_timeout": seconds} if self._is_grpc else {}

    def describe(self, model: str) -> ModelInfo:
        options: dict[str, Any] = {"as_json": True, **self.deadline(CONTROL_TIMEOUT)} if self._is_grpc else {}
        metadata = self.raw.get_model_metadata(model, **options)
        config = self.raw.get_model_config(model, **options)
        config = config["config"] if self._is_grpc else config
        # gRPC's JSON leaves out every field that is zero or empty.
        inputs, outputs = (_declared(metadata.get(side, ())) for side in ("inputs", "outputs"))
        return ModelInfo(inputs, outputs, int(config.get("max_batch_size", 0)), usual_rows(config))

    def output_shape(self, result: Any, name: str) -> tuple[int, ...] | None:
        output = result.get_output(name)
        if output is None:
            return None
        return tuple(output.shape if self._is_grpc else output["shape"])

    def carries(self, result: Any, name: str) -> bool:
        """Whether the response itself holds an output's data. Otherwise they are in a region, or empty."""
        response = result.get_response()
        if self._is_grpc:
            contents = zip(response.outputs, response.raw_output_contents, strict=False)
            return any(output.name == name and content for output, content in contents)
        output = result.get_output(name)
        return bool(output.get("data") or output.get("parameters", {}).get("binary_data_size"))

    def lists_region(self, buffer: Buffer, seconds: float) -> bool:
        status = getattr(self.raw, f"get_{buffer.transport}_shared_memory_status")(**self.deadline(seconds))
        return buffer.name in (status.regions if self._is_grpc else [region["name"] for region in status])

    def is_reachable(self) -> bool:
        try:
            return self.raw.is_server_live(**self.deadline(CONTROL_TIMEOUT))
        except (self.error, OSError):
            return False

    def was_answered(self, error: BaseException) -> bool:
        """Whether the error is the server's reply, so that it has finished with the request."""
        status = error.status() if isinstance(error, self.error) else None
        return status is not None and status not in _UNANSWERED


def _declared(tensors: list[Mapping[str, Any]]) -> tuple[DeclaredTensor, ...]:
    return tuple(
        DeclaredTensor(tensor["name"], tensor["datatype"], tuple(map(int, tensor.get("shape", ()))))
        for tensor in tensors
        if tensor["name"] not in HIDDEN_TENSORS  # A server of release 0.1.0 lists these too.
    )
