"""Keeps each sequence's state between its requests.

Triton's Python backend cannot hand state back to Triton, but all of a sequence's requests reach one instance.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from amdinfer_worker.errors import StateLost, WorkerError
from amdinfer_worker.running.jobs import Job
from amdinfer_worker.scheduling.sequences import Sequencing, State, blank_of
from amdinfer_worker.worker import Arrays, Inputs, SequenceStep
from shm.tensors import strings
from shm.tensors.contract import Contract

_IDLE_MICROSECONDS = 1_000_000
"""Triton's default."""
_SPARE_IDS = 10_000
"""An id alone is cheap to keep, and one whose request runs for long must not be taken for idle."""


class Supplied(NamedTuple):
    step: SequenceStep
    arrays: Arrays
    replaced: Collection[str]
    """Triton's own state tensors never change, and at the start may hold anything."""

    def add_to(self, inputs: Inputs) -> None:
        for name in self.replaced:
            inputs.pop(name, None)
        inputs.update(self.arrays)
        inputs.sequences = (self.step,)


class Sequences:
    """For one instance, and one thread."""

    def __init__(
        self, sequencing: Sequencing, contract: Contract, listed: Collection[str], folder: Path
    ) -> None:
        """`listed` names the outputs that callers get, and `folder` is the model's."""
        taken = {tensor.name for tensor in contract.inputs}
        self._controls = [control for control in sequencing.controls if control.tensor.name in taken]
        self._from_triton = {tensor.name for tensor in sequencing.inputs}
        self._states = sequencing.states
        self._unlisted = {tensor.name for tensor in sequencing.outputs}.difference(listed)
        batch = (1,) if contract.max_batch_size else ()
        self._initial = {state.input.name: _initial(state, batch, folder) for state in self._states}
        self._held: dict[int | str, tuple[float, Arrays]] = {}
        """When each sequence last had a request, the earliest first, and its state."""
        fields = sequencing.fields
        self._capacity = max(
            int(fields.get("oldest", {}).get("max_candidate_sequences", 0)), contract.max_batch_size, 1
        )
        if not self._states:
            self._capacity += _SPARE_IDS
        self._idle_seconds = (
            int(fields.get("max_sequence_idle_microseconds", 0)) or _IDLE_MICROSECONDS
        ) / 1e6

    def begin(self, step: SequenceStep) -> Supplied:
        """The control inputs and the state. Even a request that is then refused may start or end one."""
        state: Arrays = self._initial
        if self._states or step.id:  # Triton carries on with a sequence whose worker has been replaced.
            held = self._held.pop(step.id, None)
            if not step.start:
                if held is None:
                    raise StateLost(f"the state of the sequence {step.id!r} is lost; start it again")
                state = held[1]
            if not step.end:
                self._held[step.id] = monotonic(), state
                self._forget_abandoned()
        controls = {control.tensor.name: control.row(step) for control in self._controls}
        return Supplied(step, {**controls, **state}, self._from_triton)

    def finish(self, job: Job) -> None:
        """A request that failed leaves the state as it was."""
        (step,) = job.inputs.sequences
        if job.failure or not self._states:
            return
        if not step.end:
            state = {state.input.name: _frozen(job.outputs[state.output.name]) for state in self._states}
            self._held[step.id] = monotonic(), state
        job.outputs = {name: array for name, array in job.outputs.items() if name not in self._unlisted}

    def _forget_abandoned(self) -> None:
        """Triton does not say when a sequence times out, but it keeps only so many at once."""
        while len(self._held) > self._capacity:
            oldest = next(iter(self._held))
            if monotonic() - self._held[oldest][0] <= self._idle_seconds:
                return
            del self._held[oldest]


def _frozen(array: Any) -> np.ndarray:
    array = array.view()
    array.flags.writeable = False
    return array


def _initial(state: State, batch: tuple[int, ...], folder: Path) -> np.ndarray:
    dtype, dims = state.input.dtype, state.initial.get("dims", state.input.dims[len(batch) :])
    shape = (*batch, *(abs(int(size)) for size in dims))
    if not (name := state.initial.get("data_file")):
        return _frozen(blank_of(shape, dtype))
    try:
        data = np.fromfile(folder / "initial_state" / name, np.uint8)
        if dtype.hasobject:
            return _frozen(strings.unflatten(data, shape))
        return _frozen(np.frombuffer(data, dtype, math.prod(shape)).reshape(shape))
    except (OSError, ValueError) as error:
        raise WorkerError(f"initial_state/{name} does not hold {dtype} {list(shape)}: {error}") from None
