"""Runs a TorchScript file or a torch.export archive, on the CPU or on a GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.frameworks import common as framework
from amdinfer_worker.frameworks.cuda_graphs import CudaGraphs
from amdinfer_worker.frameworks.torch_export import Exported, is_exported
from amdinfer_worker.frameworks.torch_runtime import TorchRuntime
from amdinfer_worker.frameworks.torch_tensors import from_torch, to_torch
from amdinfer_worker.frameworks.torchscript import Script, compile_with_zentorch, load_script
from amdinfer_worker.loading.extras import installed, require
from amdinfer_worker.loading.files import model_file


class PyTorchWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        if is_exported(path := _file(settings)):
            return Exported(path).declare(settings)
        return framework.declare_tensors(settings, channels_first=True)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._torch = require("torch")
        self._runtime = TorchRuntime(settings)
        place = self._runtime.place  # Of the model; `device` is that of the arrays.
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._module: Any
        if is_exported(path := _file(settings)):
            self._module = Exported(path)
            self._declaration = self._module.declare(settings)
            self._module.open(self._declaration, place)
        else:
            self._declaration = self.declare(settings)
            self._module = Script(load_script(path, place), self._declaration)
        self._written = self._module.written
        has_text = any(
            each.dtype.hasobject for each in (*self._declaration.inputs, *self._declaration.outputs)
        )
        if isinstance(self._module, Script):
            self._speed_up(
                is_plain=not has_text and not any(each.optional for each in self._declaration.inputs)
            )
        # Without CuPy the arrays stay on the host, and torch moves them.
        self.device = place if installed("cupy") and not has_text else "cpu"

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        with self._runtime.running():
            arguments = self._arguments(inputs)
            forward = self._compiled.get(_shapes(arguments), self._module) if self._compiled else self._module
            try:
                result = forward(*arguments)
            except (RuntimeError, AssertionError, IndexError, self._torch.jit.Error) as error:
                # TorchScript puts its own traceback first and the cause last.
                cause = str(error).strip().rpartition("\n")[2]
                raise (WorkerError if "out of memory" in str(error) else BadInput)(cause) from None
            arrays = [from_torch(value, self.device) for value in result]
        return framework.as_declared(self._declaration, arrays, inputs)

    def _speed_up(self, *, is_plain: bool) -> None:
        settings, place = self.settings, self._runtime.place
        compiles = framework.run_on_blanks(self, self._declaration) and is_plain and place == "cpu"
        if settings.flag("zentorch", True) and compiles and installed("zentorch"):
            with self._runtime.running():  # As in `run`, or the first request compiles again.
                self._compile()
        is_fixed = all(-1 not in tensor.dims[1:] for tensor in self._declaration.inputs)
        if settings.flag("cuda_graphs", True) and is_plain and is_fixed and place != "cpu":
            settings.config_field("optimization.cuda.graphs")  # Granted, whether or not it is asked for.
            self._torch.cuda.set_device(place)
            self._module = CudaGraphs(self._module)

    def _compile(self) -> None:
        """Compiling takes many seconds for each shape, so it is done now, for one row and a full batch."""
        for rows in {1, self._declaration.max_batch_size or 1}:
            arguments = self._arguments(framework.blank_inputs(self._declaration, rows) or {})
            self._compiled[_shapes(arguments)] = compile_with_zentorch(self._module, arguments)

    def _arguments(self, inputs: Arrays) -> list[Any]:
        """Tensors over the caller's memory, but copies of those that the model would change."""
        return [
            to_torch(inputs[tensor.name], self._runtime.place, copy=tensor.name in self._written)
            if tensor.name in inputs
            else None
            for tensor in self._declaration.inputs
        ]


def _file(settings: Settings) -> Path:
    return model_file(settings, ".pt", "model.pt2")


def _shapes(tensors: list[Any]) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors)


TritonPythonModel = triton_model(PyTorchWorker)
