"""A request on its way through a worker, however it travelled."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from amdinfer_worker.running.placement import Placement
from amdinfer_worker.worker import Arrays, Inputs
from shm.protocol.frames import Status
from shm.tensors.contract import Contract, Plan

LATENCY_BOUNDS = (
    *(25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, float("inf")),
)


@dataclass(slots=True)
class Tally:
    """What has passed over one transport."""

    requests: int = 0
    failures: int = 0
    faults: int = 0
    """The failures that were the worker's."""
    input_bytes: int = 0
    seconds: float = 0.0
    latencies: list[int] = field(default_factory=lambda: [0] * len(LATENCY_BOUNDS))
    """How many jobs took up to each bound, and longer than the one before."""

    def count(self, job: Job) -> None:
        """The job has just ended."""
        seconds = monotonic() - job.received
        self.requests += 1
        self.input_bytes += job.plan.input_bytes
        self.seconds += seconds
        self.latencies[bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def count_refusal(self, status: str) -> None:
        """A request failed before it became a job."""
        self.requests += 1
        self.count_failure(status)

    def count_failure(self, status: str) -> None:
        self.failures += 1
        self.faults += status == Status.FAILED


class Job:
    """A request with ordinary tensors. It ends with `outputs` or with `failure`."""

    outputs: Arrays
    request_id: str = ""
    """The caller's own name for the request, for the log."""
    failure: tuple[str, str] | None = None
    slot: int = 0
    """Its place in Triton's batch, which under the direct strategy a sequence keeps."""
    offer: Any = None
    """The caller's memory for outputs, if `room` may lie there."""
    fence: Any = None
    """A CUDA event that must pass before the caller's device memory is touched."""
    uploaded: Any = None
    """A CUDA event behind an upload that was started early. `sources` are the arrays that it reads."""
    sources: tuple[Any, ...] = ()

    def __init__(self, plan: Plan, inputs: Inputs, tally: Tally) -> None:
        self.plan = plan
        self.inputs = inputs
        self.tally = tally
        self.received = monotonic()

    def room(self, placement: Placement) -> dict[str, Any]:
        """Arrays for the worker to fill."""
        return placement.blank_outputs(self.plan)

    def finish(self, outputs: Arrays, room: Arrays, placement: Placement) -> None:
        """Take the outputs now: a worker may reuse arrays of its own in its next call."""
        self.outputs = {
            name: placement.to_host(array, copy=array is not room.get(name))
            for name, array in outputs.items()
        }

    def fail(self, status: str, message: str) -> None:
        self.failure = status, message


def job_for(inputs: Inputs, contract: Contract, tally: Tally) -> Job:
    """Raises Mismatch."""
    plan = contract.plan_for(inputs)
    for name, shape in plan.reshapes.items():
        inputs[name] = inputs[name].reshape(shape)
    return Job(plan, inputs, tally)
