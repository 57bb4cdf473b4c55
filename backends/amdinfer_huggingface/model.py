"""Serves what `amdinfer add` has made of a Hugging Face model: text or photos in, answers out."""

from amdinfer_worker import triton_model
from amdinfer_worker.pretrained.worker import HuggingFaceWorker

TritonPythonModel = triton_model(HuggingFaceWorker)
