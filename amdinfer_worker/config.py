"""Between a Triton model config, as JSON, and a worker's settings and declaration."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import BaseWorker, Declaration, StreamingWorker
from shm import limits
from shm.protocol.reserved import HIDDEN_TENSORS
from shm.tensors.contract import Contract
from shm.tensors.model_config import config_tensors, config_type, instance_count
from shm.tensors.spec import Tensor, describe


def settings_from(config: dict[str, Any], directory: Path, device: str = "cpu") -> Settings:
    return Settings(
        name=config["name"],
        version=directory.name,
        directory=directory,
        filename=config.get("default_model_filename", ""),
        parameters={
            key: value.get("string_value", "") for key, value in config.get("parameters", {}).items()
        },
        device=device,
        inputs=config_tensors(config, "input", reshaped=True),
        outputs=config_tensors(config, "output", reshaped=True),
        max_batch_size=config.get("max_batch_size", 0),
        instances=instance_count(config),
        config=config,
    )


def contract_from(declaration: Declaration, settings: Settings) -> Contract:
    """The worker's tensors, or the config's if it declares none. A batch size in the config wins."""
    contract = Contract(
        tuple(declaration.inputs or settings.inputs),
        tuple(declaration.outputs or settings.outputs),
        settings.max_batch_size or declaration.max_batch_size,
    )
    if not contract.outputs:
        raise WorkerError(
            f"'{settings.name}' has no outputs; declare `outputs` in the worker or in its config"
        )
    for tensors, listed in ((contract.inputs, settings.inputs), (contract.outputs, settings.outputs)):
        _check_declared(tensors, contract.max_batch_size)
        _check_listed(listed, tensors)
    return contract


def has_bytes(contract: Contract) -> bool:
    return any(tensor.dtype.hasobject for tensor in (*contract.inputs, *contract.outputs))


def complete(config: dict[str, Any], worker_class: type[BaseWorker], directory: Path) -> Contract:
    """Add to `config` what the worker declares. It loses the hidden tensors of 0.1.0, if it names them."""
    settings = settings_from(config, directory)
    declaration = worker_class.declare(settings)
    contract = contract_from(declaration, settings)
    batched = contract.max_batch_size > 0
    config["max_batch_size"] = contract.max_batch_size
    config["input"] = _entries(contract.inputs, config.get("input", []), batched)
    config["output"] = _entries(contract.outputs, config.get("output", []), batched)
    for entry, tensor in zip(config["input"], contract.inputs, strict=True):
        entry["optional"] = tensor.optional
    if issubclass(worker_class, StreamingWorker):
        config["model_transaction_policy"] = {"decoupled": True}
    elif config.get("model_transaction_policy", {}).get("decoupled"):
        raise WorkerError("this worker gives one answer to a request; remove `decoupled` from the config")
    elif batched and "sequence_batching" not in config:
        # The supervisor bounds the queue: with a max_queue_size, Triton now and then stalls for 500 ms.
        delay = round(declaration.batch_delay * 1e6)
        config.setdefault("dynamic_batching", {"max_queue_delay_microseconds": delay})
    return contract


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


def _check_declared(tensors: Sequence[Tensor], max_batch_size: int) -> None:
    names = [tensor.name for tensor in tensors]
    if len(names) > limits.MAX_TENSORS:
        raise WorkerError(
            f"the worker declares {len(names)} inputs or outputs; the limit is {limits.MAX_TENSORS}"
        )
    if repeated := [name for name in names if names.count(name) > 1]:
        raise WorkerError(f"the worker declares '{repeated[0]}' twice; give its tensors different names")
    if reserved := HIDDEN_TENSORS.intersection(names):
        raise WorkerError(f"the name '{min(reserved)}' is reserved; give that tensor another")
    for tensor in tensors:
        if max_batch_size and tensor.dims[:1] != (-1,):
            raise WorkerError(
                f"{tensor} has no batch axis; let its first axis vary, or set max_batch_size to 0"
            )


def _check_listed(listed: Sequence[Tensor], declared: Sequence[Tensor]) -> None:
    by_name = {tensor.name: tensor for tensor in declared}
    for tensor in listed:
        match = by_name.get(tensor.name)
        dims = (match.dims or (1,)) if match else ()
        same_rank = match and match.dtype == tensor.dtype and len(dims) == len(tensor.dims)
        if not same_rank or any(
            -1 not in pair and pair[0] != pair[1] for pair in zip(dims, tensor.dims, strict=True)
        ):
            raise WorkerError(
                f"the config lists {tensor}, but the model has {describe(declared)}; "
                "correct the config, or remove its tensors to have them filled in"
            )
