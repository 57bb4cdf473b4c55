"""Write a Triton model as a plain class: arrays in, arrays out."""

from amdinfer_worker.access import allowed_path, allowed_source
from amdinfer_worker.errors import BadInput, WorkerError
from amdinfer_worker.settings import Settings
from amdinfer_worker.triton_model import triton_model
from amdinfer_worker.worker import Arrays, Declaration, Inputs, SequenceStep, StreamingWorker, Worker
from shm.tensors.spec import Tensor

__all__ = [
    "Arrays",
    "BadInput",
    "Declaration",
    "Inputs",
    "SequenceStep",
    "Settings",
    "StreamingWorker",
    "Tensor",
    "Worker",
    "WorkerError",
    "allowed_path",
    "allowed_source",
    "triton_model",
]
