"""Runs jobs on a worker: merges those that it may, and keeps one job's failure from the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from amdinfer_worker.running.jobs import Job
from amdinfer_worker.running.outputs import checked_outputs, explain
from amdinfer_worker.running.placement import Placement
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.worker import Inputs, Worker
from shm import limits
from shm.tensors.contract import Contract

SomeJob = TypeVar("SomeJob", bound=Job)


def placement_for(device: str) -> Placement:
    if device == "cpu":
        return Placement()
    from amdinfer_worker.running.cuda_placement import CudaPlacement

    return CudaPlacement(device)


class Engine:
    def __init__(
        self,
        worker: Worker,
        contract: Contract,
        turns: Turns,
        log: Callable[[str], object],
        warn: Callable[[str], object],
    ) -> None:
        self.contract = contract
        self.placement = placement_for(worker.device)
        self.turns = turns
        self.log = log
        self.warn = warn
        self.calls = 0
        self._worker = worker

    def groups(self, jobs: Iterable[SomeJob]) -> list[list[SomeJob]]:
        """Share the jobs out into calls of the worker."""
        groups: list[list[SomeJob]] = []
        filling: dict[Hashable, tuple[list[SomeJob], int]] = {}
        for job in jobs:
            rows = job.plan.rows
            if not rows or job.plan.input_bytes > limits.MAX_MERGED_BYTES:
                groups.append([job])
                continue
            parameters = job.inputs.parameters
            kind = job.plan.row_shapes, repr(parameters) if parameters else ""
            group, filled = filling.get(kind, (None, 0))
            if group is None or filled + rows > self.contract.max_batch_size:
                group, filled = [], 0
                groups.append(group)
            group.append(job)
            filling[kind] = group, filled + rows
        return groups

    def run(self, group: Sequence[Job], upcoming: Sequence[Job] = ()) -> None:
        """Finish or fail each job of one group. The uploads of `upcoming` overlap the work."""
        with self.turns:
            if len(group) == 1:
                self._run_alone(group[0], upcoming)
            elif not self._run_merged(group, upcoming):
                for job in group:
                    self._run_alone(job, upcoming)

    def _run_alone(self, job: Job, upcoming: Sequence[Job]) -> None:
        placement, plan, tally = self.placement, job.plan, job.tally
        tally.requests += 1
        tally.input_bytes += plan.input_bytes
        self.calls += 1
        try:
            try:
                if placement.on_device:
                    placement.bring((job,))
                    placement.prefetch(upcoming)
                room = job.room(placement)
                outputs = self._worker.run(job.inputs, room.copy())
                job.finish(checked_outputs(outputs, plan, placement), room, placement)
            finally:
                if placement.on_device:
                    placement.settle()
        except BaseException as error:  # Even SystemExit is only this request's failure.
            tally.failures += 1
            job.fail(*explain(error, self.log))

    def _run_merged(self, group: Sequence[Job], upcoming: Sequence[Job]) -> bool:
        """False if the batch failed. Running its jobs alone then finds the one at fault."""
        placement, first = self.placement, group[0].inputs
        self.calls += 1
        try:
            placement.bring(group)
            placement.prefetch(upcoming)
            join = placement.arrays.concatenate
            merged = Inputs({name: join([job.inputs[name] for job in group]) for name in first})
            merged.parameters = first.parameters
            plan = self.contract.plan_for(merged)
            outputs = checked_outputs(
                self._worker.run(merged, placement.empty_outputs(plan)), plan, placement
            )
            start = 0
            for job in group:
                end = start + (job.plan.rows or 0)
                job.finish({name: array[start:end] for name, array in outputs.items()}, {}, placement)
                start = end
            placement.settle()
        except BaseException as error:
            cause = f"{type(error).__name__}: {error!s:.300}"
            self.warn(f"a merged batch of {len(group)} requests failed, so each is run again alone ({cause})")
            return False
        for job in group:
            job.tally.requests += 1
            job.tally.input_bytes += job.plan.input_bytes
        return True
