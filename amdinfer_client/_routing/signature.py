"""What a client knows about a model from its Triton config."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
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
        self.ours = self.has_worker and not (self.streaming or "sequence_batching" in config)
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

    def accept_shapes(self, arrays: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Inputs in the model's shapes, and whether they came in those of the config's `dims` instead."""
        own = {tensor.name: tensor for tensor in self.inputs}
        as_listed = {
            tensor.name: _reshaped(array, tensor.dims, own[tensor.name].dims)
            for tensor in (self._on_wire["input"] if self.wire_dims else ())
            if (array := arrays.get(tensor.name)) is not None
            and tensor.accepts(array.dtype, array.shape)
            and not own[tensor.name].accepts(array.dtype, array.shape)
        }
        return arrays | as_listed, bool(as_listed)

    def to_config_shapes(self, key: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the "input" or "output" arrays that the config reshapes, as its `dims` have them."""
        return {
            tensor.name: _reshaped(arrays[tensor.name], tensor.dims, dims)
            for tensor in (self.inputs if key == "input" else self.outputs)
            if (dims := self.wire_dims.get((key, tensor.name))) and tensor.name in arrays
        }

    def to_model_shapes(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            tensor.name: _reshaped(outputs[tensor.name], dims, tensor.dims)
            for tensor in self.outputs
            if (dims := self.wire_dims.get(("output", tensor.name))) and tensor.name in outputs
        }

    def plan_for(self, arrays: Mapping[str, Any]) -> Plan:
        try:
            return self.contract.plan_for(arrays)
        except Mismatch as error:
            raise self.rejection(error) from None

    def warn_of_unheeded(self, parameters: Mapping[str, Any]) -> None:
        """Triton would drop these with no word. An ensemble passes them on to its steps."""
        batching = self.config.get("dynamic_batching", {})
        for name, field, is_there in (
            ("sequence_id", "sequence_batching", "sequence_batching" in self.config),
            ("priority", "priority_levels", int(batching.get("priority_levels", 0))),
        ):
            if name in parameters and not is_there and "ensemble_scheduling" not in self.config:
                warnings.warn(f"{name} has no effect: model '{self.name}' has no {field}", stacklevel=2)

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


def _reshaped(array: Any, dims: Sequence[int], new_dims: Sequence[int]) -> Any:
    """Triton's rule for a reshape: the axes that vary keep their order."""
    varying = iter([size for size, declared in zip(array.shape, dims, strict=False) if declared == -1])
    return array.reshape([next(varying) if size == -1 else size for size in new_dims])
