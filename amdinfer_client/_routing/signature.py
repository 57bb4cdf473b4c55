"""What a client knows about a model from its Triton config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from amdinfer_client import _errors as errors
from shm.protocol.reserved import DESCRIPTOR_INPUT
from shm.tensors.contract import Contract, Mismatch, Plan
from shm.tensors.model_config import config_tensors, instance_count
from shm.tensors.spec import Tensor


@dataclass(frozen=True)
class Signature:
    name: str
    version: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    max_batch_size: int
    streaming: bool
    ours: bool
    """Whether its worker takes descriptors."""
    backend: str
    platform: str
    config: Mapping[str, Any]

    @classmethod
    def from_config(cls, name: str, version: str, config: Mapping[str, Any]) -> Signature:
        ours = any(entry["name"] == DESCRIPTOR_INPUT for entry in config.get("input", ()))
        try:
            inputs, outputs = (config_tensors(config, key, reshaped=ours) for key in ("input", "output"))
        except (TypeError, ValueError) as error:
            raise errors.BadStatus(f"model '{name}' cannot be called: {error}") from None
        streaming = config.get("model_transaction_policy", {}).get("decoupled", False)
        backend, platform = config.get("backend", ""), config.get("platform", "")
        batch = config.get("max_batch_size", 0)
        return cls(name, version, inputs, outputs, batch, streaming, ours, backend, platform, config)

    @property
    def instances(self) -> int:
        return instance_count(self.config)

    @cached_property
    def contract(self) -> Contract:
        return Contract(self.inputs, self.outputs, self.max_batch_size)

    @cached_property
    def wire_dims(self) -> dict[tuple[str, str], tuple[int, ...]]:
        """By ("input" or "output", name): the dims on the wire, where they are not the model's own."""
        return {
            (key, seen.name): sent.dims
            for key, tensors in (("input", self.inputs), ("output", self.outputs))
            for seen, sent in zip(tensors, config_tensors(self.config, key, reshaped=False), strict=True)
            if seen.dims != sent.dims
        }

    def plan_for(self, arrays: Mapping[str, Any]) -> Plan:
        try:
            return self.contract.plan_for(arrays)
        except Mismatch as error:
            raise self.rejection(error) from None

    def rejection(self, cause: Exception) -> errors.RequestRejectedError:
        return errors.RequestRejectedError(f"model '{self.name}': {cause}")
