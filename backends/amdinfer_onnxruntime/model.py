"""Serves an ONNX file, reading and writing the caller's memory. The file alone is enough."""

from __future__ import annotations

from amdinfer_worker import Arrays, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.loading.batching import batch_delay, in_parts, requested_batch_size
from amdinfer_worker.loading.extras import installed
from amdinfer_worker.loading.files import model_file
from amdinfer_worker.onnx_serving.model_reader import read_model
from amdinfer_worker.onnx_serving.session import Session
from amdinfer_worker.onnx_serving.signature import read_signature
from shm.limits import ANY_ROWS
from shm.tensors.model_config import usual_rows


class OnnxWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        model = read_model(model_file(settings, ".onnx"), settings.outputs)
        rows = requested_batch_size(settings)
        signature = read_signature(model, settings, batched=rows > 0, may_be_wrong=True)
        if rows and not signature.has_batch_axis:
            raise WorkerError(
                f"a batch size is set, but the first axis is not free in every tensor of the model "
                f"({', '.join(map(str, (*model.inputs, *model.outputs)))}); "
                "remove max_batch_size and batch_size, or export the model with a dynamic batch axis"
            )
        # Tensors in a config with no batch size mean no batching. A lone axis is a length, not a batch.
        left_to_us = not (rows or settings.inputs or settings.outputs) and settings.flag("batching", True)
        has_rows = any(len(each.shape) > 1 for each in signature.inputs)
        is_guess = left_to_us and signature.independent_rows and has_rows
        return Declaration(
            signature.inputs,
            signature.outputs,
            signature.natural_batch_size() if is_guess else rows,
            batch_delay(settings),
            takes_more_rows=is_guess,
            exact_output_shapes=False,
        )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        model = read_model(model_file(settings, ".onnx"), settings.outputs)
        self._session = Session(model, settings, settings.text("provider", "").strip())
        # Without CuPy the arrays stay on the host, and ONNX Runtime moves them.
        self.device = self._session.device if installed("cupy") else "cpu"
        self._outputs = [tensor.name for tensor in settings.outputs or model.outputs]
        self._as_they_are = self.device == "cpu" and len(self._outputs) == len(model.outputs)
        self._usual_rows = usual_rows(settings.config) if settings.max_batch_size == ANY_ROWS else 0

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        if self._usual_rows and len(next(iter(inputs.values()))) > self._usual_rows:
            return in_parts(self.run, inputs, out, self._usual_rows)
        results = self._session.run_declared(inputs, out)
        if self._as_they_are:
            return results
        if self.device == "cpu":
            return {name: results[name] for name in self._outputs}
        import cupy

        return {name: cupy.asarray(results[name]) for name in self._outputs}

    def close(self) -> None:
        self._session.close()


TritonPythonModel = triton_model(OnnxWorker)
