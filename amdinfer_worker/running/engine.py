"""Runs jobs on a worker: merges those that it may, and keeps one job's failure from the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from amdinfer_worker.running import unwritten
from amdinfer_worker.running.faults import CALLERS_FAULTS, Faults, name_requests, start_of
from amdinfer_worker.running.jobs import Job
from amdinfer_worker.running.merging import Merger
from amdinfer_worker.running.outputs import checked_outputs
from amdinfer_worker.running.placement import Placement
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import Arrays, Inputs, Worker
from shm import limits
from shm.tensors.contract import Contract, Plan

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
        settings: Settings | None = None,
        merger: Merger | None = None,
    ) -> None:
        settings = settings or Settings()
        self.contract = contract
        self.placement = placement_for(worker.device)
        self.turns = turns
        self.faults = Faults(settings.directory, log)
        self.warn = warn
        self.calls = 0
        self.worker = worker
        self._merger = merger or Merger(contract)
        self._stamps = unwritten.Stamps(warn)
        everywhere = os.environ.get(unwritten.CHECK_VARIABLE) == "1"
        self._is_checking = settings.flag(unwritten.CHECK_PARAMETER, everywhere)
        self._run_one = self._run_joined if self._merger.joins_lone_requests else self._run_alone
        self.is_plain = not (
            self.placement.on_device or self._is_checking or self._merger.joins_lone_requests
        )
        """Whether a lone request needs nothing but a call of the worker."""

    def groups(self, jobs: Iterable[SomeJob]) -> list[list[SomeJob]]:
        """Share the jobs out into calls of the worker."""
        groups: list[list[SomeJob]] = []
        filling: dict[Hashable, tuple[list[SomeJob], int]] = {}
        kind_of = self._merger.kind
        for job in jobs:
            rows = job.plan.rows
            if not rows or job.plan.input_bytes > limits.MAX_MERGED_BYTES:
                groups.append([job])
                continue
            parameters = job.inputs.parameters
            kind = kind_of(job), repr(parameters) if parameters else ""
            group, filled = filling.get(kind, (None, 0))
            if group is None or filled + rows > (self.contract.usual_rows or self.contract.max_batch_size):
                group, filled = [], 0
                groups.append(group)
            group.append(job)
            filling[kind] = group, filled + rows
        return groups

    def run(self, group: Sequence[Job], upcoming: Sequence[Job] = ()) -> None:
        """Finish or fail each job of one group. The uploads of `upcoming` overlap the work."""
        with self.turns:
            if len(group) == 1:
                job = group[0]
                self._run_one(job, upcoming)
                job.tally.count(job)
            else:
                self._run_merged(group, upcoming)
                for job in group:
                    job.tally.count(job)

    def _run_alone(self, job: Job, upcoming: Sequence[Job]) -> None:
        placement = self.placement
        self.calls += 1
        try:
            try:
                if placement.on_device:
                    placement.bring((job,))
                    placement.prefetch(upcoming)
                room = job.room(placement)
                if self._is_checking:
                    outputs = unwritten.run_checked(self._call, job.plan, job.inputs, room)
                elif job.offer:
                    outputs = self._stamps.run(self._call, job.plan, job.inputs, room)
                else:
                    outputs = self._call(job.plan, job.inputs, room)
                job.finish(outputs, room, placement)
            finally:
                if placement.on_device:
                    placement.settle()
        except BaseException as error:  # Even SystemExit is only this request's failure.
            self.fail((job,), error)

    def _run_joined(self, job: Job, upcoming: Sequence[Job]) -> None:
        try:
            self._call_merged((job,), upcoming)
        except BaseException as error:
            self.fail((job,), error)

    def _run_merged(self, group: Sequence[Job], upcoming: Sequence[Job]) -> None:
        try:
            return self._call_merged(group, upcoming)
        except BaseException as error:
            failure = error  # In here, later errors would be chained to it.
        self._recover(group, upcoming, failure)
        del failure  # It holds this frame, and so would keep the callers' memory until the next collection.

    def _call_merged(self, group: Sequence[Job], upcoming: Sequence[Job]) -> None:
        placement, merger = self.placement, self._merger
        self.calls += 1
        try:
            placement.bring(group)
            placement.prefetch(upcoming)
            merged = merger.join(group, placement.arrays)
            plan = merger.contract.plan_for(merged)
            room = placement.blank_outputs(plan)
            if self._is_checking:
                outputs = unwritten.run_checked(self._call, plan, merged, room)
            else:
                outputs = self._call(plan, merged, room)
            for job, share in zip(group, merger.split(outputs, group), strict=True):
                job.finish(share, {}, placement)
        finally:
            placement.settle()

    def _recover(self, group: Sequence[Job], upcoming: Sequence[Job], error: BaseException) -> None:
        """Running the jobs of a failed batch alone finds the one at fault."""
        is_refusal = isinstance(error, CALLERS_FAULTS)
        if self._merger.keeps_state and not is_refusal:
            self.fail(group, error)
            return
        faults = sum(job.tally.faults for job in group)
        for job in group:
            self._run_one(job, upcoming)
        event = f"{name_requests([job.request_id for job in group])} failed"
        if is_refusal:
            self.warn(f"{event}, so each is run again alone ({type(error).__name__}: {error!s:.300})")
        elif faults == sum(job.tally.faults for job in group):  # Otherwise it is in the log already.
            self.faults.log(f"{event}, though none does alone", error, start_of(self.worker.run))

    def _call(self, plan: Plan, inputs: Inputs, room: Arrays) -> dict[str, Any]:
        return checked_outputs(self.worker.run(inputs, dict(room)), plan, self.placement)

    def fail(self, group: Sequence[Job], error: BaseException) -> None:
        ids = [job.request_id for job in group]
        status, message = self.faults.explain(error, ids, start_of(self.worker.run))
        for job in group:
            job.tally.count_failure(status)
            job.fail(status, message)
