"""What `sequence_batching` adds to a model's tensors: control inputs, and state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amdinfer_worker.errors import BadInput, WorkerError
from amdinfer_worker.running.jobs import Job
from amdinfer_worker.running.merging import Merger
from amdinfer_worker.worker import Arrays, Inputs, SequenceStep
from shm.tensors.contract import Contract
from shm.tensors.model_config import config_tensors
from shm.tensors.spec import Tensor

IDLE = SequenceStep(0, False, False)
_FLAG_TYPES = {
    "int32_false_true": "TYPE_INT32",
    "fp32_false_true": "TYPE_FP32",
    "bool_false_true": "TYPE_BOOL",
}


@dataclass(frozen=True)
class Control:
    tensor: Tensor
    kind: str
    """START, END, READY or CORRID."""
    false_true: Sequence[Any]

    def row(self, step: SequenceStep) -> np.ndarray:
        dtype = self.tensor.dtype
        if self.kind != "CORRID":
            is_true = {"START": step.start, "END": step.end, "READY": step is not IDLE}[self.kind]
            value = np.array(self.false_true[is_true], dtype)
        elif dtype.hasobject:
            value = np.array(str(step.id or "").encode(), object)
        elif isinstance(step.id, int):
            value = np.array(step.id, np.uint64).astype(dtype)  # As on Triton, it keeps the low bits.
        else:
            raise BadInput(f"the control input {self.tensor} needs a sequence_id that is a number")
        return value.reshape([1] * len(self.tensor.shape))


@dataclass(frozen=True)
class State:
    input: Tensor
    output: Tensor
    initial: Mapping[str, Any]
    """The config's `initial_state`, if any."""


class Sequencing:
    """What a config asks for. It is false if that has no `sequence_batching`."""

    def __init__(self, config: Mapping[str, Any], max_batch_size: int) -> None:
        def tensor(name: str, data_type: str, dims: Sequence[Any]) -> Tensor:
            entry = {"name": name, "data_type": data_type, "dims": dims}
            return config_tensors({"max_batch_size": max_batch_size, "input": [entry]}, "input", False)[0]

        self._is_asked = "sequence_batching" in config
        self.fields: Mapping[str, Any] = config.get("sequence_batching", {})
        self.max_batch_size = max_batch_size
        self.controls = []
        for entry in self.fields.get("control_input", ()):
            for control in entry.get("control", ()):
                key = next(filter(control.get, _FLAG_TYPES), "")
                kind = control.get("kind", "START").removeprefix("CONTROL_SEQUENCE_")
                declared = tensor(entry["name"], _FLAG_TYPES.get(key) or control.get("data_type", ""), [1])
                self.controls.append(Control(declared, kind, control.get(key, ())))
        self.states = [
            State(
                tensor(entry["input_name"], entry["data_type"], entry.get("dims", ())),
                tensor(entry["output_name"], entry["data_type"], entry.get("dims", ())),
                next(iter(entry.get("initial_state", ())), {}),
            )
            for entry in self.fields.get("state", ())
        ]

    def __bool__(self) -> bool:
        return self._is_asked

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return *(control.tensor for control in self.controls), *(state.input for state in self.states)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(state.output for state in self.states)

    @property
    def keeps_slots(self) -> bool:
        """Whether a model may hold state by row: each sequence keeps its row, and READY marks idle ones."""
        has_ready = any(control.kind == "READY" for control in self.controls)
        return has_ready and self.max_batch_size > 1 and not self.states and "oldest" not in self.fields


class SlotMerger(Merger):
    """Puts each request in its sequence's row, with zeros in the rows between."""

    joins_lone_requests = True

    def __init__(self, contract: Contract, controls: Sequence[Control]) -> None:
        super().__init__(contract, keeps_state=True)
        self._idle = {control.tensor.name: control.row(IDLE) for control in controls}

    def join(self, group: Sequence[Job], arrays: Any) -> Inputs:
        first, by_slot = group[0].inputs, {job.slot: job.inputs for job in group}
        idle = Inputs()
        idle.sequences = (IDLE,)
        for name, array in first.items():
            blank = self._idle[name] if name in self._idle else blank_of(array.shape, array.dtype)
            idle[name] = arrays.asarray(blank)
        rows = [by_slot.get(slot, idle) for slot in range(max(by_slot) + 1)]
        inputs = first.with_arrays({name: arrays.concatenate([row[name] for row in rows]) for name in first})
        inputs.sequences = tuple(row.sequences[0] for row in rows)
        return inputs

    def split(self, outputs: Arrays, group: Sequence[Job]) -> Iterator[Arrays]:
        for job in group:
            yield {name: array[job.slot : job.slot + 1] for name, array in outputs.items()}


def blank_of(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)


def refuse_unhonoured(fields: Mapping[str, Any], is_streaming: bool) -> None:
    if fields.get("iterative_sequence"):
        raise WorkerError(
            "a worker never has a request scheduled again; remove iterative_sequence from the config, "
            "and yield each step's answer from a StreamingWorker"
        )
    if any(state.get("use_growable_memory") for state in fields.get("state", ())):
        raise WorkerError(
            "state is kept in the host's memory here; remove use_growable_memory from the config"
        )
    if is_streaming and fields.get("state"):
        raise WorkerError(
            "a streaming worker cannot have sequence_batching's `state`; keep it in the worker, by the ids "
            "in inputs.sequences"
        )
