"""Runs a quantised ONNX model on an AMD DPU or NPU, through ONNX Runtime's Vitis AI provider."""

from __future__ import annotations

from collections.abc import Mapping

from amdinfer_worker import triton_model
from amdinfer_worker.loading.files import existing_file
from amdinfer_worker.onnx_serving.accelerator import AcceleratorWorker


class VitisWorker(AcceleratorWorker):
    provider = "vitisai"
    compiled_suffix = ".xmodel"
    compiled_advice = (
        "Export the quantised network as ONNX with the Vitis AI quantizer, and name that file; "
        "to run a kernel of an xclbin, use the xrt worker"
    )
    usual_batch_size = 1

    def provider_options(self) -> Mapping[str, str]:
        name = self.settings.text("config_file", "")
        return {"config_file": str(existing_file(self.settings, name))} if name else {}


TritonPythonModel = triton_model(VitisWorker)
