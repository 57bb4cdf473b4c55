"""What a protocol adapter does: one Triton call for each method, with our errors and no conveniences."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from amdinfer_client import _errors as errors

if TYPE_CHECKING:
    from amdinfer_client._protocols.cooperative import Waiter

API_KEY_HEADER = "amdinfer-api-key"
API_KEY_VARIABLE = "AMDINFER_API_KEY"

Parameters = Mapping[str, bool | int | float | str]

# The forms that answers must have. A key that ends in "?" may be missing.
_NAMED = [{"name": str}]
_METADATA = {"name": str, "version": str, "extensions?": [str]}
_TENSORS = [{"name": str, "data_type": str, "dims?": list}]
_CONFIG = {"name": str, "max_batch_size?": int, "input?": _TENSORS, "output?": _TENSORS}


class SharedTensor(NamedTuple):
    """A tensor in a region that is registered with Triton. An offered output has no dtype or shape."""

    region: str
    offset: int
    nbytes: int
    dtype: np.dtype | None = None
    shape: tuple[int, ...] = ()


@dataclass(slots=True)
class Call:
    """One inference request as Triton sees it. Arrays are C-contiguous; BYTES is an object array."""

    model: str
    inputs: Mapping[str, np.ndarray | SharedTensor]
    version: str = ""
    parameters: Parameters | None = None
    request_id: str = ""
    headers: Mapping[str, str] | None = None
    shared_outputs: Mapping[str, SharedTensor | None] = field(default_factory=dict)
    """If not empty, the outputs to ask for and where to put each; None stands for the wire."""
    opaque_output: str = ""
    """If set, the one output to ask for. It comes back as flat uint8, whatever type and shape it claims."""
    classes: Mapping[str, int] | None = None
    """If set, the outputs to ask for, each as that many best classes: BYTES of "score:index:label"."""
    answered_version: str = ""
    """The protocol sets this to the version of the model that gave the latest answer."""
    waiter: Waiter | None = None
    """If set, the call waits on an asyncio loop."""

    def asked_outputs(self) -> tuple[tuple[str, SharedTensor | int | None], ...]:
        """Each output's place, or its number of classes, or None for the wire. Empty asks for all."""
        if self.opaque_output:
            return ((self.opaque_output, None),)
        return tuple((self.classes or self.shared_outputs).items())


class Protocol(ABC):
    """Safe to share between threads and across `fork`. A timeout is for a whole method; None is no limit."""

    address: str
    streams_keep_shapes = True

    def server_live(self, timeout: float | None) -> bool:
        """Raises ConnectionError when the server is down, like every other method."""
        return self._ask("ServerLive", timeout).get("live", False)

    def server_ready(self, timeout: float | None) -> bool:
        return self._ask("ServerReady", timeout).get("ready", False)

    def server_metadata(self, timeout: float | None) -> dict[str, Any]:
        return _checked(self._ask("ServerMetadata", timeout), _METADATA)

    def model_ready(self, model: str, version: str, timeout: float | None) -> bool:
        """False for an unknown model."""
        try:
            return bool(model) and self._ask("ModelReady", timeout, name=model, version=version).get(
                "ready", False
            )
        except errors.RequestRejectedError:
            return False

    def model_config(self, model: str, version: str, timeout: float | None) -> dict[str, Any]:
        """The config as JSON, with the field names of config.pbtxt. Empty fields may be missing."""
        return _checked(self._ask("ModelConfig", timeout, name=model, version=version).get("config"), _CONFIG)

    def loaded_versions(self, timeout: float | None) -> dict[str, list[str]]:
        """From the statistics call, which unlike the index lists every model and is never locked."""
        loaded: dict[str, list[str]] = {}
        for row in _checked(self._ask("ModelStatistics", timeout).get("model_stats", []), _NAMED):
            loaded.setdefault(row["name"], []).append(str(row.get("version", "")))
        return {
            name: sorted(versions, key=lambda text: (len(text), text)) for name, versions in loaded.items()
        }

    def repository_index(self, timeout: float | None) -> list[dict[str, Any]]:
        return _checked(self._ask("RepositoryIndex", timeout).get("models", []), _NAMED)

    def log_settings(self, timeout: float | None) -> dict[str, Any]:
        return self._ask("LogSettings", timeout)

    def load_model(self, model: str, timeout: float | None) -> None:
        self._ask("RepositoryModelLoad", timeout, model_name=model)

    def unload_model(self, model: str, timeout: float | None) -> None:
        self._ask("RepositoryModelUnload", timeout, model_name=model)

    def register_host_region(self, name: str, key: str, size: int, timeout: float | None) -> None:
        self._ask("SystemSharedMemoryRegister", timeout, name=name, key=key, offset=0, byte_size=size)

    def register_cuda_region(
        self, name: str, handle: bytes, device: int, size: int, timeout: float | None
    ) -> None:
        self._ask(
            "CudaSharedMemoryRegister",
            timeout,
            name=name,
            raw_handle=handle,
            device_id=device,
            byte_size=size,
        )

    def registered_regions(self, cuda: bool, timeout: float | None) -> list[str]:
        """The names of all clients' regions."""
        found = self._ask(f"{'Cuda' if cuda else 'System'}SharedMemoryStatus", timeout).get("regions", [])
        return _names(list(found.values()) if isinstance(found, dict) else found)

    def unregister_region(self, name: str, cuda: bool, timeout: float | None) -> None:
        self._ask(f"{'Cuda' if cuda else 'System'}SharedMemoryUnregister", timeout, name=name)

    @abstractmethod
    def _ask(self, method: str, timeout: float | None, **fields: Any) -> dict[str, Any]:
        """A call that runs no model, with the names that Triton's gRPC service has for it and its fields."""

    @abstractmethod
    def infer(self, call: Call, timeout: float | None) -> dict[str, np.ndarray | SharedTensor]:
        """The outputs by name, as writable arrays unless they went to shared memory."""

    @abstractmethod
    def stream(
        self, call: Call, timeout: float | None, later_timeout: float | None
    ) -> Generator[dict[str, np.ndarray], None, None]:
        """A streaming model's answers: the first within `timeout`. Closing the generator cancels.

        Where `streams_keep_shapes` is false, tensors are flat and typed as JSON types them.
        """

    @abstractmethod
    def close(self) -> None:
        """Drop the connections. Harmless to repeat."""


def garbled(cause: object) -> errors.BadStatus:
    return errors.BadStatus(
        f"the server's answer is not one of Triton's ({cause!s:.200}); check the address, and any proxy"
    )


def _names(rows: Any) -> list[str]:
    return list(dict.fromkeys(row["name"] for row in _checked(rows, _NAMED)))


def _checked(value: Any, form: Any) -> Any:
    kind: Any = form if isinstance(form, type) else type(form)
    if not isinstance(value, kind):
        raise garbled(f"it has {value!r:.40} where {form} belongs")
    for item in value if isinstance(form, list) else ():
        _checked(item, form[0])
    for key in form if isinstance(form, dict) else ():
        if not key.endswith("?") or key[:-1] in value:
            _checked(value.get(key.rstrip("?")), form[key])
    return value
