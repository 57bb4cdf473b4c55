"""A caller's next frame usually has the layout of its last, and then all that a job works out is known."""

from __future__ import annotations

import numpy as np

from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.outputs import checked_outputs
from amdinfer_worker.transports.framed import FrameJob
from amdinfer_worker.worker import Inputs
from shm import limits
from shm.link.attach import Link
from shm.protocol import frames
from shm.protocol.frames import OFFER, PLACE

_ndarray, _zeros, _place = np.ndarray, np.zeros, PLACE.unpack_from
_NO_OFFER = bytes(OFFER.size)


class Repeat:
    """Made from a job that has succeeded, which then stands for each later frame in the counts."""

    def __init__(self, engine: Engine, frame: bytes, job: FrameJob) -> None:
        self.job = FrameJob(job.plan, job.inputs.with_arrays({}), job.tally)
        self.job.replies, self.job.version = job.replies, job.version
        self._engine, self._head, self._size = engine, frames.head_of(frame), len(frame)
        self._inputs, self._parameters = job.entries, job.inputs.parameters
        # In the order that the worker returned them, as every other reply has it.
        order = [entry.name for entry in frames.parse_head(frames.head_of(job.reply)).entries]
        known = sorted(job.plan.known, key=lambda output: (*order, output.name).index(output.name))
        self._outputs = [output[:3] for output in known]
        self._reply = frames.Layout([(*output, False) for output in self._outputs], {"version": job.version})

    @staticmethod
    def suits(engine: Engine, frame: bytes, job: FrameJob) -> bool:
        """Numbers in, and small outputs of known shapes."""
        plan = job.plan
        is_plain = job.entries and frame.endswith(_NO_OFFER) and frames.head_of(frame)
        is_known = len(plan.known) == len(plan.outputs) and not plan.gives_strings
        is_small = all(output.nbytes <= limits.INLINE_BYTES for output in plan.known)
        return bool(engine.is_plain and is_plain and is_known and is_small and not job.failure)

    def read(self, frame: bytes, link: Link) -> Inputs | None:
        """None leaves the frame to a `FrameReader`, which says what is wrong with it."""
        if not (len(frame) == self._size and frame.startswith(self._head) and frame.endswith(_NO_OFFER)):
            return None
        inputs = Inputs()
        if self._parameters:
            inputs.parameters = self._parameters
        for name, dtype, shape, in_region, start in self._inputs:
            if not in_region:
                inputs[name] = _ndarray(shape, dtype, frame, start)
                continue
            number, offset = _place(frame, start)
            if offset % dtype.itemsize:
                return None
            try:
                inputs[name] = link.regions[number].view(shape, dtype, offset, False)
            except (KeyError, ValueError, TypeError, OverflowError):
                return None
        return inputs

    def run(self, inputs: Inputs) -> bytes:
        """The reply. The caller counts `job` once that is on its way."""
        engine, job, room, fields = self._engine, self.job, {}, []
        job.failure = None
        for name, dtype, shape in self._outputs:
            room[name] = _zeros(shape, dtype)
        with engine.turns:
            engine.calls += 1
            try:
                outputs = engine.worker.run(inputs, room)
                if type(outputs) is dict and len(outputs) == len(self._outputs):
                    for name, dtype, shape in self._outputs:
                        array = outputs.get(name)
                        if type(array) is not _ndarray or array.dtype != dtype or array.shape != shape:
                            break
                        fields.append(array.tobytes())
                    else:
                        return self._reply.pack(self._reply.head, *fields)
                job.finish(checked_outputs(outputs, job.plan, engine.placement), {}, engine.placement)
            except BaseException as error:
                engine.fail((job,), error)
        return job.reply
