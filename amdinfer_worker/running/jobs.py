"""A request on its way through a worker, however it travelled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from amdinfer_worker.running.placement import Placement
from amdinfer_worker.worker import Arrays, Inputs
from shm.tensors.contract import Plan


@dataclass(slots=True)
class Tally:
    """What has passed over one transport."""

    requests: int = 0
    failures: int = 0
    input_bytes: int = 0


class Job:
    """A request with ordinary tensors. It ends with `outputs` or with `failure`."""

    outputs: Arrays
    request_id: str = ""
    """The caller's own name for the request, for the log."""
    failure: tuple[str, str] | None = None
    fence: Any = None
    """A CUDA event that must pass before the caller's device memory is touched."""
    uploaded: Any = None
    """A CUDA event behind an upload that was started early. `sources` are the arrays that it reads."""
    sources: tuple[Any, ...] = ()

    def __init__(self, plan: Plan, inputs: Inputs, tally: Tally) -> None:
        self.plan = plan
        self.inputs = inputs
        self.tally = tally

    def room(self, placement: Placement) -> dict[str, Any]:
        """Arrays for the worker to fill."""
        return placement.empty_outputs(self.plan)

    def finish(self, outputs: Arrays, room: Arrays, placement: Placement) -> None:
        """Take the outputs now: a worker may reuse arrays of its own in its next call."""
        self.outputs = {
            name: placement.to_host(array, copy=array is not room.get(name))
            for name, array in outputs.items()
        }

    def fail(self, status: str, message: str) -> None:
        self.failure = status, message
