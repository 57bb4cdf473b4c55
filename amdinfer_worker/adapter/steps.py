"""A Triton request's place in its sequence."""

from __future__ import annotations

from typing import Any

import triton_python_backend_utils as pb_utils

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.scheduling.sequences import Sequencing
from amdinfer_worker.worker import SequenceStep


def check_controls(sequencing: Sequencing) -> None:
    """Before 2.54, Triton pads a text id and its Python backend then fails the request."""
    is_2_55 = hasattr(pb_utils.InferenceResponse, "parameters")
    if not is_2_55 and any(control.tensor.dtype.hasobject for control in sequencing.controls):
        raise WorkerError(
            "a CONTROL_SEQUENCE_CORRID of TYPE_STRING needs Triton 2.55 or later; remove that control_input "
            "and read the id from inputs.sequences, or use numbers as ids"
        )


def is_filler(request: Any) -> bool:
    """The direct strategy sends one for each idle row of a batch. Its inputs may hold anything."""
    return not request.correlation_id() and not request.requested_output_names()


def step_of(request: Any) -> SequenceStep:
    if not (sequence := request.correlation_id()):  # A warm-up.
        return SequenceStep(0, True, True)
    start, end = (
        pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
        pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    )
    return SequenceStep(sequence, bool(request.flags() & start), bool(request.flags() & end))
