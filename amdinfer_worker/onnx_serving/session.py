"""An ONNX model, open on the execution provider that its config asks for."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import onnxruntime

from amdinfer_worker import Arrays, BadInput, Inputs, Settings, WorkerError
from amdinfer_worker.onnx_serving.compiling import (
    COMPILING_PROVIDERS,
    compiling,
    most_rows,
    shapes_at,
    warm_up_inputs,
)
from amdinfer_worker.onnx_serving.options import ACCELERATORS, NVIDIA_PROVIDERS, gpu_provider, onnx_options
from amdinfer_worker.onnx_serving.strings import run_on_text
from model_runtime import (
    DeviceFaultError,
    DeviceUnavailableError,
    ExecutionError,
    InvalidTensorError,
    ModelFileError,
    ModelRunner,
    ModelRunnerConfig,
)
from model_runtime.popef import Model
from shm.caches import keep
from shm.limits import INLINE_BYTES

_log = logging.getLogger(__name__)
_ERRORS_ONLY = 3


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
        # A file that misstates an output's shape would draw a warning for every request.
        onnxruntime.set_default_logger_severity(_ERRORS_ONLY)

        self._misfits: dict[tuple[Any, ...], bool] = {}
        """The input shapes for which the outputs have proved to be other than the file says."""
        self._has_text = any(spec.dtype.hasobject for spec in (*model.inputs, *model.weights, *model.outputs))

        def start(name: str) -> None:
            with compiling(model, settings, onnx_options(settings, name, provider_options or {})) as options:
                self._runner = ModelRunner(model, ModelRunnerConfig(onnx=options))
                self.provider = options.provider
                if settings.flag("warm_up", self.provider in COMPILING_PROVIDERS):
                    self._warm_up(model, settings)

        try:
            try:
                start(provider or (gpu_provider(settings) if on_gpu else "cpu"))
            except DeviceUnavailableError as error:
                if provider:
                    raise WorkerError(f"{error}{advice}") from None
                # Triton gives every model a GPU when the machine has one, asked for or not.
                _log.warning("'%s' runs on the CPU: %s", settings.name, error)
                settings.fields_read.discard(ACCELERATORS)
                start("cpu")
        except (ModelFileError, ValueError) as error:
            raise WorkerError(str(error)) from None
        self.device = "cpu"
        """Where arrays may lie. Host arrays always do, and then the results are on the host too."""
        if self.provider in NVIDIA_PROVIDERS and not self._has_text:
            self.device = settings.device if on_gpu else "cuda:0"
        self._direct = None if self._has_text else self._runner._direct_runs()

    def run_declared(self, inputs: Inputs, out: Arrays) -> Arrays:
        """`run`, for inputs that are known to have the model's own types and shapes.

        Given `out`, it may return arrays that its next call overwrites.
        """
        if self._direct is None:
            return self.run(inputs, out)
        for array in out.values():
            # A smaller output is copied into the reply, which costs less than binding memory for it.
            if array.nbytes > INLINE_BYTES:
                return self.run(inputs, out)
        try:
            return self._direct.run(inputs, out)
        except DeviceFaultError as error:
            raise WorkerError(str(error)) from None
        except ExecutionError as error:
            raise BadInput(str(error)) from None

    def run(self, inputs: Arrays, out: Arrays) -> Arrays:
        """Return every output, written into `out` where that has an array for it."""
        if self._has_text:
            return run_on_text(lambda feeds: self._run(feeds, {}), inputs)
        return self._run(inputs, out)

    def _warm_up(self, model: Model, settings: Settings) -> None:
        try:
            if (shapes := shapes_at(model, settings, most_rows(settings))) is None:
                raise BadInput("an axis other than the batch is free; fix its size in the config")
            self.run(warm_up_inputs(model, shapes), {})
        except BadInput as error:
            _log.warning(
                "'%s' was not warmed up, so a request may wait while it compiles: %s", settings.name, error
            )

    def _run(self, inputs: Arrays, out: Arrays) -> Arrays:
        try:
            try:
                fits = not (self._misfits and _shapes(inputs) in self._misfits)
                return self._runner.executeInto(inputs, out if fits else None)
            except (InvalidTensorError, ExecutionError) as error:
                if not (out and fits) or isinstance(error, DeviceFaultError):
                    raise
            # A file may misstate an output's shape, and then its result does not fit in `out`.
            results = self._runner.executeInto(inputs, None)
            keep(self._misfits, _shapes(inputs), True)
            return results
        except DeviceFaultError as error:
            raise WorkerError(str(error)) from None
        except (ExecutionError, InvalidTensorError) as error:
            raise BadInput(str(error)) from None

    def close(self) -> None:
        self._direct = None
        self._runner.close()


def _shapes(inputs: Arrays) -> tuple[Any, ...]:
    return tuple(array.shape for array in inputs.values())
