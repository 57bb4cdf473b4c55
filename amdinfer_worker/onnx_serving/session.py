"""An ONNX model, open on the execution provider that its config asks for."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping

import onnxruntime
import psutil

from amdinfer_worker import Arrays, BadInput, Inputs, Settings, WorkerError
from amdinfer_worker.loading.parameters import bounded
from model_runtime import (
    DeviceFaultError,
    DeviceUnavailableError,
    ExecutionError,
    InvalidTensorError,
    ModelFileError,
    ModelRunner,
    ModelRunnerConfig,
    OnnxOptions,
)
from model_runtime.popef import Model
from shm.limits import INLINE_BYTES

_log = logging.getLogger(__name__)
_ERRORS_ONLY = 3
_NVIDIA_PROVIDERS = ("cuda", "tensorrt")
_SPIN_MICROSECONDS = 2000
_CROWDED_SPIN_MICROSECONDS = 200
"""With more threads than cores, the thread that a spinner waits for may be waiting for its core."""


class Session:
    """With no `provider`, it uses the GPU that Triton chose if it can, and else the CPU."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        provider: str = "",
        *,
        provider_options: Mapping[str, str] | None = None,
        advice: str = "",
    ) -> None:
        on_gpu = settings.device != "cpu"
        gpu = int(settings.device.partition(":")[2]) if on_gpu else 0
        cores = _cores()
        threads = bounded(settings, "threads", 0, 0, 1024) or cores
        spinning = _spinning(settings, is_crowded=settings.instances * threads > cores)
        # A file that misstates an output's shape would draw a warning for every request.
        onnxruntime.set_default_logger_severity(_ERRORS_ONLY)

        def start(name: str) -> None:
            options = OnnxOptions(name, gpu, threads, provider_options or {}, spinning)
            self._runner = ModelRunner(model, ModelRunnerConfig(onnx=options))
            self.provider = options.provider

        try:
            try:
                start(provider or ("cuda" if on_gpu else "cpu"))
            except DeviceUnavailableError as error:
                if provider:
                    raise WorkerError(f"{error}{advice}") from None
                # Triton gives every model a GPU when the machine has one, asked for or not.
                _log.warning("'%s' runs on the CPU: %s", settings.name, error)
                start("cpu")
        except (ModelFileError, ValueError) as error:
            raise WorkerError(str(error)) from None
        self.device = f"cuda:{gpu}" if self.provider in _NVIDIA_PROVIDERS else "cpu"
        """Where arrays may lie. Host arrays always do, and then the results are on the host too."""
        self._direct_run = self._runner._direct_run()

    def run_declared(self, inputs: Inputs, out: Arrays) -> Arrays:
        """`run`, for inputs that are known to have the model's own types and shapes."""
        if self._direct_run is None:
            return self.run(inputs, out)
        for array in out.values():
            # A smaller output is copied into the reply, which costs less than binding memory for it.
            if array.nbytes > INLINE_BYTES:
                return self.run(inputs, out)
        try:
            return self._direct_run(inputs)
        except DeviceFaultError as error:
            raise WorkerError(str(error)) from None
        except ExecutionError as error:
            raise BadInput(str(error)) from None

    def run(self, inputs: Arrays, out: Arrays) -> Arrays:
        """Return every output, written into `out` where that has an array for it."""
        try:
            try:
                return self._runner.executeInto(inputs, out)
            except InvalidTensorError:
                # Nothing has run. A file may misstate an output's shape, and the runner holds `out` to it.
                return self._runner.executeInto(inputs, None)
        except DeviceFaultError as error:
            raise WorkerError(str(error)) from None
        except (ExecutionError, InvalidTensorError) as error:
            raise BadInput(str(error)) from None

    def close(self) -> None:
        self._direct_run = None
        self._runner.close()


def _cores() -> int:
    """Left to count them, ONNX Runtime pins its threads, and the serving thread wakes on their cores."""
    allowed = len(os.sched_getaffinity(0))
    return min(psutil.cpu_count(logical=False) or allowed, allowed)


def _spinning(settings: Settings, *, is_crowded: bool) -> dict[str, str]:
    """Idle threads spin only from one operator to the next: the caller and other instances need the cores."""
    usual = _CROWDED_SPIN_MICROSECONDS if is_crowded else _SPIN_MICROSECONDS
    limit = bounded(settings, "spin_us", usual, 0, 1_000_000)
    return {
        "session.force_spinning_stop": "1",
        "session.intra_op.allow_spinning": "1" if limit else "0",
        "session.intra_op.spin_duration_us": str(limit),  # Older releases ignore this one.
    }
