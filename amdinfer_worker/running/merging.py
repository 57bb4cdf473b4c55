"""Joins requests into one call of the worker, and shares its outputs out."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from amdinfer_worker.running.jobs import Job
from amdinfer_worker.worker import Arrays, Inputs
from shm.tensors.contract import Contract


class Merger:
    """Along the first axis. `ragged` and `sequences` have the other ways."""

    joins_lone_requests = False
    """Whether even a request that runs alone must pass through `join` and `split`."""

    def __init__(self, contract: Contract, keeps_state: bool = False) -> None:
        self.contract = contract
        """The tensors as the worker sees them."""
        self.keeps_state = keeps_state
        """Whether a call may change the worker, so that one which has failed cannot be repeated."""

    def kind(self, job: Job) -> Hashable:
        """Only requests of one kind can be merged."""
        return job.plan.row_shapes

    def join(self, group: Sequence[Job], arrays: Any) -> Inputs:
        """`arrays` is the module that makes the worker's arrays."""
        names = group[0].inputs
        return joined(
            group, {name: arrays.concatenate([job.inputs[name] for job in group]) for name in names}
        )

    def split(self, outputs: Arrays, group: Sequence[Job]) -> Iterator[Arrays]:
        start = 0
        for job in group:
            end = start + (job.plan.rows or 0)
            yield {name: array[start:end] for name, array in outputs.items()}
            start = end


def joined(group: Sequence[Job], arrays: Arrays) -> Inputs:
    inputs = group[0].inputs.with_arrays(arrays)
    if inputs.sequences:
        inputs.sequences = tuple(step for job in group for step in job.inputs.sequences)
    return inputs
