"""Between a Triton model config, as JSON, and a worker's settings and declaration."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amdinfer_worker.contracts import contract_from
from amdinfer_worker.errors import WorkerError
from amdinfer_worker.loading.unread import Parameters
from amdinfer_worker.scheduling.arrangement import arrange
from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import BaseWorker, StreamingWorker
from shm.limits import ANY_ROWS
from shm.tensors.contract import Contract
from shm.tensors.model_config import config_tensors, config_type, instance_count
from shm.tensors.spec import Tensor

__all__ = ["complete", "contract_from", "has_bytes", "settings_from"]


def settings_from(config: dict[str, Any], directory: Path, device: str = "cpu") -> Settings:
    return Settings(
        name=config["name"],
        version=directory.name,
        directory=directory,
        filename=config.get("default_model_filename", ""),
        parameters=Parameters(
            (key, value.get("string_value", "")) for key, value in config.get("parameters", {}).items()
        ),
        device=device,
        inputs=config_tensors(config, "input", reshaped=True),
        outputs=config_tensors(config, "output", reshaped=True),
        max_batch_size=config.get("max_batch_size", 0),
        instances=instance_count(config),
        config=config,
    )


def has_bytes(contract: Contract) -> bool:
    return any(tensor.dtype.hasobject for tensor in (*contract.inputs, *contract.outputs))


def complete(config: dict[str, Any], worker_class: type[BaseWorker], directory: Path) -> Contract:
    """Add to `config` what the worker declares. It loses the hidden tensors of 0.1.0, if it names them."""
    settings = settings_from(config, directory)
    arranged = arrange(worker_class, settings)
    contract, sequencing = arranged.contract, arranged.sequencing
    inputs = _for_callers(contract.inputs, sequencing.inputs, settings.inputs)
    outputs = _for_callers(contract.outputs, sequencing.outputs, settings.outputs)
    if not outputs:
        raise WorkerError("the model's outputs are all state; list in the config those that a caller gets")
    batched = contract.max_batch_size > 0
    config["max_batch_size"] = contract.max_batch_size
    config["input"] = _entries(inputs, config.get("input", []), batched)
    config["output"] = _entries(outputs, config.get("output", []), batched)
    for entry, tensor in zip(config["input"], inputs, strict=True):
        entry["optional"] = tensor.optional
    if issubclass(worker_class, StreamingWorker):
        config["model_transaction_policy"] = {"decoupled": True}
    elif config.get("model_transaction_policy", {}).get("decoupled"):
        raise WorkerError("this worker gives one answer to a request; remove `decoupled` from the config")
    elif batched and "sequence_batching" not in config:
        # The supervisor bounds the queue: with a max_queue_size, Triton now and then stalls for 500 ms.
        delay = round(arranged.declaration.batch_delay * 1e6)
        batching = config.setdefault("dynamic_batching", {"max_queue_delay_microseconds": delay})
        if contract.max_batch_size == ANY_ROWS and not batching.get("preferred_batch_size"):
            batching["preferred_batch_size"] = [contract.usual_rows]  # Triton merges no more than that.
    return contract


def _for_callers(
    tensors: Sequence[Tensor], scheduled: Sequence[Tensor], listed: Sequence[Tensor]
) -> list[Tensor]:
    hidden = {tensor.name for tensor in scheduled} - {tensor.name for tensor in listed}
    return [tensor for tensor in tensors if tensor.name not in hidden]


def _entries(tensors: Sequence[Tensor], listed: list[dict[str, Any]], batched: bool) -> list[dict[str, Any]]:
    by_name = {entry["name"]: entry for entry in listed}
    entries = []
    for tensor in tensors:
        dims = list(tensor.dims[batched:])
        entry: dict[str, Any] = {
            "name": tensor.name,
            "data_type": config_type(tensor.dtype),
            "dims": dims or [1],
        }
        if batched and not dims:
            entry["reshape"] = {"shape": []}
        entries.append(by_name.get(tensor.name, entry))
    return entries
