"""Runs one kernel of an xclbin on an FPGA, on the caller's own pages where the platform allows."""

from __future__ import annotations

from pathlib import Path

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.loading.batching import batch_delay, requested_batch_size
from amdinfer_worker.loading.files import model_file
from amdinfer_worker.loading.parameters import bounded
from amdinfer_worker.regions import region_of
from shm.xrt import Device, KernelRunner, Prototype, ShapeError, XrtError

DEFAULT_RUN_TIMEOUT_MS = 10_000
MAX_RUN_TIMEOUT_MS = 3_600_000


class XrtWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        prototype = _prototype(settings)
        batch_size = requested_batch_size(settings)
        if batch_size:
            _check_batch_axis(prototype)
        return Declaration(prototype.inputs, prototype.outputs, batch_size, batch_delay(settings))

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        prototype, xclbin = _prototype(settings), model_file(settings, ".xclbin")
        timeout = bounded(settings, "run_timeout", DEFAULT_RUN_TIMEOUT_MS, 1, MAX_RUN_TIMEOUT_MS) / 1000
        try:
            binding = settings.text("binding", "c").strip().lower()
            self._card = Device(settings.text("device", "0"), binding=binding)
            self.runner = self._open_runner(xclbin, prototype, timeout)
        except XrtError as error:
            raise WorkerError(str(error)) from error

    def _open_runner(self, xclbin: Path, prototype: Prototype, timeout: float) -> KernelRunner:
        try:
            kernel = self._card.open_kernel(xclbin, self.settings.text("kernel", "").strip())
            return KernelRunner(kernel, prototype, timeout=timeout, region_of=region_of)
        except BaseException:
            self._card.close()
            raise

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        try:
            return self.runner.run(inputs, out)
        except ShapeError as error:
            raise BadInput(str(error)) from error
        except XrtError as error:
            raise WorkerError(str(error)) from error

    def close(self) -> None:
        self._card.close()


def _prototype(settings: Settings) -> Prototype:
    text = settings.text("arguments")
    try:
        return Prototype(text)
    except ValueError as error:
        raise WorkerError(f"the parameter 'arguments' is wrong: {error}") from None


def _check_batch_axis(prototype: Prototype) -> None:
    tensors = (*prototype.inputs, *prototype.outputs)
    rows = tensors[0].shape[0]
    for tensor in tensors:
        if not isinstance(rows, str) or tensor.shape[0] != rows or rows in tensor.shape[1:]:
            raise WorkerError(
                f"to batch, every tensor needs the same named first axis, but '{tensor.name}' is "
                f"{list(tensor.shape)}; give it one, or leave out the batch size"
            )


TritonPythonModel = triton_model(XrtWorker)
