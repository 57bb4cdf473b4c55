"""What a protocol adapter does: one Triton call for each method, with our errors and no conveniences."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

API_KEY_HEADER = "amdinfer-api-key"
API_KEY_VARIABLE = "AMDINFER_API_KEY"

Parameters = Mapping[str, bool | int | float | str]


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
    answered_version: str = ""
    """The protocol sets this to the version of the model that gave the latest answer."""


class Protocol(ABC):
    """Safe to share between threads and across `fork`. Timeouts are seconds, and None is no limit."""

    address: str
    streams_keep_shapes = True

    @abstractmethod
    def server_live(self, timeout: float | None) -> bool:
        """Raises ConnectionError when the server is down, like every other method."""

    @abstractmethod
    def server_ready(self, timeout: float | None) -> bool: ...

    @abstractmethod
    def server_metadata(self, timeout: float | None) -> dict[str, Any]:
        """`name`, `version` and `extensions`."""

    @abstractmethod
    def model_ready(self, model: str, version: str, timeout: float | None) -> bool:
        """False for an unknown model."""

    @abstractmethod
    def model_config(self, model: str, version: str, timeout: float | None) -> dict[str, Any]:
        """The config as JSON, with the field names of config.pbtxt. Empty fields may be missing."""

    @abstractmethod
    def loaded_models(self, timeout: float | None) -> list[str]:
        """From the statistics call, which unlike the index lists every model and is never locked."""

    @abstractmethod
    def repository_index(self, timeout: float | None) -> list[dict[str, Any]]: ...

    @abstractmethod
    def load_model(self, model: str, timeout: float | None) -> None: ...

    @abstractmethod
    def unload_model(self, model: str, timeout: float | None) -> None: ...

    @abstractmethod
    def register_host_region(self, name: str, key: str, size: int, timeout: float | None) -> None: ...

    @abstractmethod
    def register_cuda_region(
        self, name: str, handle: bytes, device: int, size: int, timeout: float | None
    ) -> None: ...

    @abstractmethod
    def registered_regions(self, cuda: bool, timeout: float | None) -> list[str]:
        """The names of all clients' regions."""

    @abstractmethod
    def unregister_region(self, name: str, cuda: bool, timeout: float | None) -> None: ...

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
