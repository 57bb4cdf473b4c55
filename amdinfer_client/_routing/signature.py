"""What a client knows about a model from its Triton config."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from amdinfer_client import _errors as errors
from shm.protocol.reserved import HIDDEN_TENSORS, SCHEDULING_PARAMETERS
from shm.tensors.contract import Contract, Mismatch, Plan
from shm.tensors.model_config import (
    CACHE_REFUSAL,
    config_tensors,
    has_cache,
    instance_count,
    scheduler_feature,
)
from shm.tensors.spec import Tensor


def names_our_worker(config: Mapping[str, Any]) -> bool:
    """Whether the config alone shows that a worker of ours runs the model."""
    backend = config.get("backend", "")
    return (
        backend.startswith("amdinfer_")
        or (backend == "onnxruntime" and config.get("runtime") == "model.py")
        or any(entry["name"] in HIDDEN_TENSORS for entry in config.get("input", ()))
    )


@dataclass
class Signature:
    name: str
    version: str
    config: Mapping[str, Any]
    has_worker: bool = False
    """Whether a worker of ours runs the model."""

    def __post_init__(self) -> None:
        config = self.config
        self.backend: str = config.get("backend", "")
        self.platform: str = config.get("platform", "")
        self.max_batch_size: int = config.get("max_batch_size", 0)
        self.streaming: bool = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.is_cached = self.has_worker and has_cache(config)
        self.needs_scheduler = scheduler_feature(config)
        try:
            self._on_wire = {key: config_tensors(config, key, reshaped=False) for key in ("input", "output")}
        except (TypeError, ValueError) as error:
            raise errors.BadStatus(f"model '{self.name}' cannot be called: {error}") from None
        has_bytes = any(tensor.dtype.hasobject for tensors in self._on_wire.values() for tensor in tensors)
        self.ours = self.has_worker and not (self.streaming or has_bytes or "sequence_batching" in config)
        """Whether it is called in its worker's own shapes, and by descriptor unless it has a cache."""
        self.inputs, self.outputs = (config_tensors(config, key, self.ours) for key in ("input", "output"))

    @cached_property
    def why_no_descriptors(self) -> str:
        if self.streaming:
            return "is streaming"
        if not self.ours:
            return "is not run by an amdinfer worker" + " that takes descriptors" * self.has_worker
        return "has Triton's response cache, which must see its inputs" if self.is_cached else ""

    @cached_property
    def placeholders(self) -> list[Tensor]:
        """The least that Triton lets through in one row. All requests send the same, so that they batch."""
        every = [
            Tensor(tensor.name, tensor.dtype, list(map(abs, tensor.dims)), optional=tensor.optional)
            for tensor in config_tensors(self.config, "input", reshaped=False, hidden=True)
        ]
        # If none is required, a batch still needs one. A worker of 0.1.0 would run on any but its hidden one.
        every.sort(key=lambda tensor: (tensor.name not in HIDDEN_TENSORS, _nbytes(tensor)))
        return [tensor for tensor in every if not tensor.optional] or every[:1]

    @cached_property
    def placeholder_bytes(self) -> int:
        return sum(map(_nbytes, self.placeholders))

    @property
    def manner(self) -> tuple[Any, ...]:
        """All that decides whether a request gets as far as the model."""
        outputs = [tensor.name for tensor in self.outputs]
        return self.inputs, self._on_wire["input"], outputs, self.max_batch_size, self.why_no_descriptors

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
            for seen, sent in zip(tensors, self._on_wire[key], strict=True)
            if seen.dims != sent.dims
        }

    def plan_for(self, arrays: Mapping[str, Any]) -> Plan:
        try:
            return self.contract.plan_for(arrays)
        except Mismatch as error:
            raise self.rejection(error) from None

    def check_cacheable(self, parameters: Mapping[str, Any]) -> None:
        if parameters.keys() - SCHEDULING_PARAMETERS:
            raise self.rejection(CACHE_REFUSAL)

    def check_cached_answer(self, outputs: Mapping[str, Any], plan: Plan) -> None:
        """The cache keeps a failure as an answer with no outputs, and its key leaves the shapes out."""
        if not outputs:
            raise errors.BadStatus(
                f"model '{self.name}' failed on these inputs before, and Triton's response cache repeats "
                "that without the cause until the server restarts; see its log"
            )
        for name, array in outputs.items():
            if plan.rows and len(array) != plan.rows:
                raise errors.BadStatus(
                    f"Triton's response cache answered for the same bytes in another shape ('{name}' is "
                    f"{list(array.shape)}); let one axis of each input vary, or remove response_cache"
                )

    def rejection(self, cause: object) -> errors.RequestRejectedError:
        return errors.RequestRejectedError(f"model '{self.name}': {cause}")


def _nbytes(tensor: Tensor) -> int:
    return math.prod(tensor.dims) * tensor.dtype.itemsize
