"""A Triton model instance for a streaming worker. One thread lets the requests take turns."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Generator
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from amdinfer_worker.adapter import tensors
from amdinfer_worker.adapter.metrics import Metrics, tally_samples
from amdinfer_worker.errors import WorkerError
from amdinfer_worker.running.engine import placement_for
from amdinfer_worker.running.jobs import Job, Tally
from amdinfer_worker.running.outputs import checked_outputs, explain
from amdinfer_worker.running.pulse import Pulse
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.worker import Arrays, Inputs, StreamingWorker
from shm import limits
from shm.protocol.frames import Status
from shm.tensors.contract import Contract

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class _Stream(NamedTuple):
    sender: Any
    answers: Generator[Arrays, None, None]


class StreamingInstance:
    def __init__(self, worker: StreamingWorker, contract: Contract, model: str) -> None:
        self._worker = worker
        self._contract = contract
        self._placement = placement_for(worker.device)
        self._pulse = Pulse(model)
        self._turns = Turns(self._pulse)
        self._tally = Tally()
        self._closing = False
        self._streams: queue.SimpleQueue[_Stream | None] = queue.SimpleQueue()
        self._metrics = Metrics(model, lambda: tally_samples("wire", self._tally))
        self._thread = threading.Thread(target=self._serve, name="streams", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            self._tally.requests += 1
            try:
                if self._streams.qsize() >= limits.MAX_STREAMS:
                    raise WorkerError(
                        f"the worker has its limit of {limits.MAX_STREAMS} streams; try again later"
                    )
                inputs = tensors.request_inputs(request, tensors.request_parameters(request))
                # They outlive this call.
                inputs.update({name: array.copy() for name, array in inputs.items()})
                self._streams.put(_Stream(sender, self._answers(inputs)))
            except Exception as error:
                self._fail(sender, *explain(error, tensors.log_error))

    def close(self) -> None:
        try:
            self._closing = True
            self._streams.put(None)
            self._thread.join()
            self._metrics.close()
            self._worker.close()
        finally:
            self._pulse.close()

    def _answers(self, inputs: Inputs) -> Generator[Arrays, None, None]:
        plan = self._contract.plan_for(inputs)
        for name, shape in plan.reshapes.items():
            inputs[name] = inputs[name].reshape(shape)
        self._tally.input_bytes += plan.input_bytes
        job = Job(plan, inputs, self._tally)
        self._placement.bring((job,))
        answers = iter(self._worker.stream(inputs))
        try:
            for outputs in answers:
                job.finish(checked_outputs(outputs, plan, self._placement), {}, self._placement)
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
            elif self._closing:
                self._fail(stream.sender, Status.FAILED, "the model was unloaded during the stream")
            else:
                stream.sender.send(flags=_FINAL)
        except BaseException as error:
            self._fail(stream.sender, *explain(error, tensors.log_error))

    def _fail(self, sender: Any, status: str, message: str) -> None:
        self._tally.failures += 1
        with contextlib.suppress(pb_utils.TritonModelException):  # The caller has gone.
            sender.send(tensors.error_response(status, message), flags=_FINAL)
