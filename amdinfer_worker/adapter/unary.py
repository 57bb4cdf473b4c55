"""A Triton model instance for a worker that gives one answer to each request."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from amdinfer_worker.adapter import tensors
from amdinfer_worker.adapter.log import log_fault, request_id
from amdinfer_worker.adapter.metrics import Metrics, Sample, tally_samples, work_samples
from amdinfer_worker.adapter.steps import is_filler, step_of
from amdinfer_worker.errors import BadInput
from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.jobs import Job, Tally, job_for
from amdinfer_worker.running.ledger import Ledger, is_rejection
from amdinfer_worker.running.pulse import DIRECTORY_VARIABLE, Pulse
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.scheduling.arrangement import Arrangement
from amdinfer_worker.scheduling.states import Sequences
from amdinfer_worker.transports.descriptors import ATTACH_SECONDS, Descriptors
from amdinfer_worker.transports.framed import FrameJob
from amdinfer_worker.worker import Worker
from shm.link import beacon
from shm.protocol.descriptor import REPLY_MARK
from shm.protocol.frames import Status
from shm.protocol.reserved import DESCRIPTOR_PARAMETER, TRITON_SHM_PARAMETER
from shm.tensors.model_config import CACHE_REFUSAL, config_tensors, has_cache


class UnaryInstance:
    def __init__(self, worker: Worker, arranged: Arrangement, sequences: Sequences | None) -> None:
        settings = arranged.settings
        model, config = settings.name, settings.config
        self._model = model
        self._sequences = sequences
        self._worker = worker
        log, warn = partial(log_fault, settings), partial(tensors.log_warning, model)
        self._pulse = Pulse(model)
        try:
            self._engine = Engine(
                worker, arranged.contract, Turns(self._pulse), log, warn, settings, arranged.merger
            )
        except BaseException:
            self._pulse.close()
            raise
        self._ledger = Ledger(model, settings.version, settings.directory)
        self._descriptors = Descriptors(self._engine, model, settings.version, self._ledger)
        self._by_wire, self._by_triton_shm = self._descriptors.by_wire, Tally()
        self._is_cached = has_cache(config)
        if self._is_cached and any(
            tensor.dims.count(-1) > 1 for tensor in config_tensors(config, "input", False)
        ):
            self.warn(
                "response_cache ignores shapes: inputs with the same bytes in another shape share an answer"
            )
        # Triton looks at the reply's shape only to apply a `reshape`, for which the rank must be right.
        carrier = config_tensors(config, "output", reshaped=True)[0]
        self._reply_name, self._reply_shape = carrier.name, (*[1] * len(carrier.shape[1:]), -1)
        self._beacon = None if DIRECTORY_VARIABLE in os.environ else beacon.light(config)
        self._metrics = Metrics(settings, self._samples)

    def execute(self, requests: list[Any]) -> list[Any]:
        if self._sequences is None:
            return self._answer(requests)
        slots = [slot for slot, request in enumerate(requests) if not is_filler(request)]
        responses = [tensors.response({}) for _ in requests]
        for slot, response in zip(
            slots, self._answer([requests[slot] for slot in slots], slots), strict=True
        ):
            responses[slot] = response
        return responses

    def warn(self, message: str) -> None:
        """In the log, and in `amdinfer models`."""
        tensors.log_warning(self._model, message)
        self._pulse.warn(message)

    def close(self) -> None:
        try:
            self._descriptors.close()
            self._ledger.close()
            self._metrics.close()
            self._worker.close()
        finally:
            self._pulse.close()

    def _answer(self, requests: list[Any], slots: Sequence[int] = ()) -> list[Any]:
        deadline = time.monotonic() + ATTACH_SECONDS
        received = [self._receive(request, deadline) for request in requests]
        for slot, item in zip(slots, received, strict=False):
            if isinstance(item, Job):
                item.slot = slot
        jobs = [job for job in received if isinstance(job, Job)]
        groups = [jobs] if len(jobs) == 1 else self._engine.groups(jobs)
        for group, upcoming in zip(groups, [*groups[1:], []], strict=False):
            self._engine.run(group, upcoming)
        if self._sequences is not None:
            for job in jobs:
                self._sequences.finish(job)
        if len(jobs) < len(received) or any(job.failure for job in jobs):
            self._correct_counts(requests, received)
        return [self._respond(item) for item in received]

    def _receive(self, request: Any, deadline: float) -> Job | bytes | tuple[str, str]:
        """A job to run, a finished reply frame, or a failure."""
        tally, sequences = self._by_wire, self._sequences
        try:
            added = None if sequences is None else sequences.begin(step_of(request))
            parameters = tensors.request_parameters(request)
            if parameters.pop(TRITON_SHM_PARAMETER, False):
                tally = self._by_triton_shm
            elif DESCRIPTOR_PARAMETER in parameters:
                tally = self._descriptors.by_reference
            if (limit := self._pulse.take_excess()) is not None:
                tally.count_refusal(Status.OVERLOADED)
                return Status.OVERLOADED, f"Exceeds maximum queue size of {limit:,} (--queue-limit)"
            if parameters and self._is_cached:
                raise BadInput(CACHE_REFUSAL)
            if DESCRIPTOR_PARAMETER not in parameters:
                inputs = tensors.request_inputs(request, parameters)
                if added is not None:
                    added.add_to(inputs)
                job: Job | bytes = job_for(inputs, self._engine.contract, tally)
            elif sequences is None:
                job = self._descriptors.receive(parameters[DESCRIPTOR_PARAMETER], deadline)
            else:
                raise BadInput("a model with sequence_batching takes its tensors in Triton's request")
            if isinstance(job, Job) and not job.request_id:
                job.request_id = request_id(request)
            return job
        except Exception as error:
            status, message = self._engine.faults.explain(error, [request_id(request)])
            tally.count_refusal(status)
            return status, message

    def _correct_counts(self, requests: list[Any], received: list[Any]) -> None:
        for request, item in zip(requests, received, strict=True):
            if not isinstance(item, Job) or item.failure:
                inputs = request.inputs() if self._engine.contract.max_batch_size else ()
                is_failure = not isinstance(item, bytes) or is_rejection(item)
                self._ledger.correct(int(inputs[0].shape()[0]) if inputs else 1, is_failure)
        if not any(isinstance(item, Job) for item in received):
            self._ledger.take_back_call()

    def _respond(self, item: Job | bytes | tuple[str, str]) -> Any:
        if isinstance(item, tuple):
            return tensors.error_response(*item)
        if isinstance(item, bytes | FrameJob):
            reply = bytearray(REPLY_MARK) + (item if isinstance(item, bytes) else item.reply)
            return tensors.response(
                {self._reply_name: np.frombuffer(reply, np.uint8).reshape(self._reply_shape)}
            )
        return tensors.error_response(*item.failure) if item.failure else tensors.response(item.outputs)

    def _samples(self) -> Iterator[Sample]:
        descriptors = self._descriptors
        yield from tally_samples("wire", self._by_wire)
        yield from tally_samples("triton-shm", self._by_triton_shm)
        yield from tally_samples("reference", descriptors.by_reference)
        yield from tally_samples("lane", descriptors.by_lane)
        yield from work_samples(self._engine.calls, self._engine.turns)
        yield "amdinfer_fallbacks_total", (), descriptors.fallbacks
        yield "amdinfer_regions", (), descriptors.links.region_count()
        yield "amdinfer_lanes", (), len(descriptors.lanes)
