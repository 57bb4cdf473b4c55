"""Checks a worker's declaration, and the tensors that a config lists against it."""

from __future__ import annotations

from collections.abc import Sequence

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import Declaration
from shm import limits
from shm.protocol.reserved import HIDDEN_TENSORS
from shm.tensors.contract import Contract
from shm.tensors.model_config import usual_rows
from shm.tensors.spec import Tensor, describe


def contract_from(declaration: Declaration, settings: Settings) -> Contract:
    """The worker's tensors, or the config's if it declares none. A batch size in the config wins."""
    # The sequence batcher makes a slot for every row that is allowed.
    takes_more = declaration.takes_more_rows and "sequence_batching" not in settings.config
    contract = Contract(
        tuple(declaration.inputs or settings.inputs),
        tuple(declaration.outputs or settings.outputs),
        settings.max_batch_size or (limits.ANY_ROWS if takes_more else declaration.max_batch_size),
        usual_rows=usual_rows(settings.config) or declaration.max_batch_size * takes_more,
        exact_output_shapes=declaration.exact_output_shapes,
    )
    if not contract.outputs:
        raise WorkerError(
            f"'{settings.name}' has no outputs; declare `outputs` in the worker or in its config"
        )
    for tensors, listed in ((contract.inputs, settings.inputs), (contract.outputs, settings.outputs)):
        _check_declared(tensors, contract.max_batch_size)
        check_listed(listed, tensors)
    return contract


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


def check_listed(listed: Sequence[Tensor], declared: Sequence[Tensor]) -> None:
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
