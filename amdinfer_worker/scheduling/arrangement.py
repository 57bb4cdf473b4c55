"""Fits a worker to its config: what it is told, what a request holds, and how requests are merged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from amdinfer_worker.contracts import check_listed, contract_from
from amdinfer_worker.errors import WorkerError
from amdinfer_worker.loading.fields import field_value
from amdinfer_worker.running.merging import Merger
from amdinfer_worker.scheduling.ragged import Ragged, RaggedMerger
from amdinfer_worker.scheduling.sequences import Sequencing, SlotMerger, refuse_unhonoured
from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import BaseWorker, Declaration, StreamingWorker
from shm.tensors.contract import Contract
from shm.tensors.spec import Tensor

_FOR_TENSORRT = (
    "input.is_shape_tensor",
    "input.is_non_linear_format_io",
    "output.is_shape_tensor",
    "output.is_non_linear_format_io",
    "instance_group.profile",
)


@dataclass
class Arrangement:
    settings: Settings
    """For the worker. Its tensors are those that the model takes and gives."""
    declaration: Declaration
    contract: Contract
    """For one request, with its control inputs and state."""
    merger: Merger
    sequencing: Sequencing
    warnings: list[str] = field(default_factory=list)


def arrange(worker_class: type[BaseWorker], listed: Settings) -> Arrangement:
    """`listed` has the tensors as the config lists them."""
    is_streaming = issubclass(worker_class, StreamingWorker)
    refuse_unhonoured(listed.config.get("sequence_batching", {}), is_streaming)
    for path in _FOR_TENSORRT:
        if field_value(listed.config, path):
            raise WorkerError(
                f"the config field '{path}' is for TensorRT plans, which no worker runs; remove it"
            )
    ragged = Ragged(listed.config)
    in_rows: Callable[[], Arrangement] = partial(_in_rows, worker_class, listed, ragged)
    if is_streaming or not ragged:
        return in_rows()
    flat: list[Callable[[], Arrangement]] = [partial(_flat, worker_class, listed, ragged, tells_outputs=True)]
    if ragged.scattered:  # The model may give these in any shape.
        flat.append(partial(_flat, worker_class, listed, ragged, tells_outputs=False))
    # A worker that declares a ragged input in the config's shape gets a call for each shape.
    first, *others = [*flat, in_rows] if ragged.batch_inputs or ragged.scattered else [in_rows, *flat]
    try:
        return first()
    except WorkerError:
        for other in others:
            with contextlib.suppress(WorkerError):
                return other()
        raise


def _in_rows(worker_class: type[BaseWorker], listed: Settings, ragged: Ragged) -> Arrangement:
    settings = _with_sequencing(listed)
    declaration = _declare(worker_class, settings)
    contract = contract_from(declaration, listed)
    if taken := _names(contract.inputs).intersection(ragged.batch_inputs):
        raise WorkerError(
            f"a streaming worker's requests are never merged; remove the batch_input '{min(taken)}'"
        )
    sequencing = Sequencing(listed.config, contract.max_batch_size)
    check_listed(
        _only(sequencing.inputs, _names(contract.inputs) | _state_names(sequencing)), contract.inputs
    )
    check_listed(sequencing.outputs, contract.outputs)
    if sequencing.keeps_slots:
        merger: Merger = SlotMerger(contract, sequencing.controls)
    else:
        merger = Merger(contract, keeps_state=bool(sequencing) and not sequencing.states)
    warnings = _untaken([*_names(sequencing.inputs), *ragged.batch_inputs], contract)
    warnings += [
        f"the batch_output '{name}' has no effect, as the worker gives it in rows"
        for name in ragged.scattered
    ]
    return Arrangement(settings, declaration, contract, merger, sequencing, warnings)


def _flat(
    worker_class: type[BaseWorker], listed: Settings, ragged: Ragged, tells_outputs: bool
) -> Arrangement:
    """The worker is called as a model that does not batch, on tensors that hold the whole batch."""
    if not listed.outputs:
        raise WorkerError("a config for ragged batches must list the outputs as a caller gets them")
    whole, sequencing = _with_sequencing(listed), Sequencing(listed.config, listed.max_batch_size)
    inputs, outputs = ragged.model_inputs(whole.inputs), ragged.model_outputs(whole.outputs)
    settings = replace(
        listed, inputs=inputs, outputs=outputs * tells_outputs, max_batch_size=0, is_ragged=True
    )
    declaration = _declare(worker_class, settings)
    inner = contract_from(
        replace(declaration, max_batch_size=0, takes_more_rows=False), Settings(name=listed.name)
    )
    taken = _names(inner.inputs) | _names(listed.inputs) | _state_names(sequencing)
    check_listed(_only(inputs, taken), inner.inputs)
    any_shape = {tensor.name: tensor.shape for tensor in inner.outputs if tensor.name in ragged.scattered}
    check_listed([Tensor(t.name, t.dtype, any_shape.get(t.name, t.shape)) for t in outputs], inner.outputs)
    if lacking := [
        tensor for tensor in inner.inputs if not (tensor.optional or tensor.name in _names(inputs))
    ]:
        raise WorkerError(
            f"the model takes {lacking[0]}; list it in the config, as an input or a batch_input"
        )
    contract = Contract(_only(whole.inputs, taken), whole.outputs, listed.max_batch_size)
    ragged.check(contract)
    merger = RaggedMerger(inner, bool(sequencing) and not sequencing.states, ragged)
    return Arrangement(settings, declaration, contract, merger, sequencing, _untaken(_names(inputs), inner))


def _with_sequencing(listed: Settings) -> Settings:
    """A config that lists no outputs leaves them all to the model, so none is added to it."""
    sequencing = Sequencing(listed.config, listed.max_batch_size)
    inputs, outputs = (
        (*own, *(tensor for tensor in added if tensor.name not in _names(own)))
        for own, added in ((listed.inputs, sequencing.inputs), (listed.outputs, sequencing.outputs))
    )
    return replace(listed, inputs=inputs, outputs=outputs if listed.outputs else ())


def _declare(worker_class: type[BaseWorker], settings: Settings) -> Declaration:
    declared = worker_class.declare(settings)
    return replace(
        declared, inputs=declared.inputs or settings.inputs, outputs=declared.outputs or settings.outputs
    )


def _untaken(offered: Collection[str], contract: Contract) -> list[str]:
    return [
        f"the config has Triton's scheduler supply '{name}', but the model takes no such input"
        for name in sorted(set(offered) - _names(contract.inputs))
    ]


def _names(tensors: Sequence[Tensor]) -> set[str]:
    return {tensor.name for tensor in tensors}


def _state_names(sequencing: Sequencing) -> set[str]:
    return {state.input.name for state in sequencing.states}


def _only(tensors: Sequence[Tensor], names: set[str]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.name in names]
