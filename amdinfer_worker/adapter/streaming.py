"""A Triton model instance for a streaming worker. One thread lets the requests take turns."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from amdinfer_worker.adapter import tensors
from amdinfer_worker.adapter.log import log_fault, request_id
from amdinfer_worker.adapter.metrics import Metrics, Sample, tally_samples, work_samples
from amdinfer_worker.adapter.steps import is_filler, step_of
from amdinfer_worker.running.engine import placement_for
from amdinfer_worker.running.faults import Faults, line_of, start_of
from amdinfer_worker.running.jobs import Job, Tally, job_for
from amdinfer_worker.running.outputs import checked_outputs
from amdinfer_worker.running.pulse import Pulse
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.scheduling.arrangement import Arrangement
from amdinfer_worker.scheduling.states import Sequences
from amdinfer_worker.worker import Arrays, StreamingWorker
from shm import limits
from shm.protocol.frames import Status

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class _Stream(NamedTuple):
    sender: Any
    job: Job
    answers: Generator[Arrays, None, None]


class StreamingInstance:
    def __init__(self, worker: StreamingWorker, arranged: Arrangement, sequences: Sequences | None) -> None:
        settings = arranged.settings
        self._model = settings.name
        self._worker = worker
        self._contract = arranged.contract
        self._sequences = sequences
        self._placement = placement_for(worker.device)
        self._faults = Faults(settings.directory, partial(log_fault, settings))
        self._last_yield = start_of(worker.stream)
        self._pulse = Pulse(settings.name)
        self._turns = Turns(self._pulse)
        self._tally = Tally()
        self._calls = 0
        self._closing = False
        self._streams: queue.SimpleQueue[_Stream | None] = queue.SimpleQueue()
        self._metrics = Metrics(settings, self._samples)
        self._thread = threading.Thread(target=self._serve, name="streams", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                if self._sequences and is_filler(request):
                    sender.send(flags=_FINAL)
                    continue
                if self._streams.qsize() >= limits.MAX_STREAMS:
                    self._tally.requests += 1
                    self._refuse(
                        sender, f"the worker has its limit of {limits.MAX_STREAMS} streams; try again later"
                    )
                    continue
                inputs = tensors.request_inputs(request, tensors.request_parameters(request))
                if self._sequences:
                    self._sequences.begin(step_of(request)).add_to(inputs)
                # They outlive this call.
                inputs.update({name: array.copy() for name, array in inputs.items()})
                job = job_for(inputs, self._contract, self._tally)
                job.request_id = request_id(request)
                self._streams.put(_Stream(sender, job, self._answers(job)))
            except Exception as error:
                status, message = self._faults.explain(error, [request_id(request)])
                self._tally.count_refusal(status)
                _send_error(sender, status, message)

    def warn(self, message: str) -> None:
        """In the log, and in `amdinfer models`."""
        tensors.log_warning(self._model, message)
        self._pulse.warn(message)

    def close(self) -> None:
        try:
            self._closing = True
            self._streams.put(None)
            self._thread.join()
            self._metrics.close()
            self._worker.close()
        finally:
            self._pulse.close()

    def _answers(self, job: Job) -> Generator[Arrays, None, None]:
        self._calls += 1
        self._last_yield = start_of(self._worker.stream)
        self._placement.bring((job,))
        answers = iter(self._worker.stream(job.inputs))
        try:
            for outputs in answers:
                if frame := getattr(answers, "gi_frame", None):
                    self._last_yield = line_of(frame.f_code, frame.f_lineno)
                job.finish(checked_outputs(outputs, job.plan, self._placement), {}, self._placement)
                yield job.outputs
        finally:
            if isinstance(answers, Generator):
                answers.close()

    def _serve(self) -> None:
        while not (self._closing and self._streams.empty()):
            self._advance(self._streams.get())

    def _advance(self, stream: _Stream | None) -> None:
        if stream is None:
            return
        try:
            with self._turns:
                if self._closing or stream.sender.is_cancelled():
                    stream.answers.close()
                outputs = next(stream.answers, None)
            if outputs is not None:
                stream.sender.send(tensors.response(outputs))
                self._streams.put(stream)
                return
            if self._closing:
                self._refuse(stream.sender, "the model was unloaded during the stream")
            else:
                stream.sender.send(flags=_FINAL)
        except BaseException as error:
            status, message = self._faults.explain(error, [stream.job.request_id], self._last_yield)
            self._tally.count_failure(status)
            _send_error(stream.sender, status, message)
        self._tally.count(stream.job)

    def _refuse(self, sender: Any, message: str) -> None:
        """A failure that is nobody's mistake."""
        self._tally.failures += 1
        _send_error(sender, Status.FAILED, message)

    def _samples(self) -> Iterator[Sample]:
        yield from tally_samples("wire", self._tally)
        yield from work_samples(self._calls, self._turns)


def _send_error(sender: Any, status: str, message: str) -> None:
    with contextlib.suppress(pb_utils.TritonModelException):  # The caller has gone.
        sender.send(tensors.error_response(status, message), flags=_FINAL)
