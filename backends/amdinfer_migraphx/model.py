"""Runs an ONNX model on an AMD GPU, through ONNX Runtime's MIGraphX provider."""

from amdinfer_worker import triton_model
from amdinfer_worker.onnx_serving.accelerator import AcceleratorWorker


class MigraphxWorker(AcceleratorWorker):
    provider = "migraphx"
    compiled_suffix = ".mxr"
    compiled_advice = "Use the ONNX file that it was compiled from: MIGraphX compiles that for your GPU"
    usual_batch_size = 64


TritonPythonModel = triton_model(MigraphxWorker)
