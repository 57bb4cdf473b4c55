"""Runs a TorchScript model, on the CPU (through zentorch when it is installed) or on a GPU."""

from __future__ import annotations

from typing import Any

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.frameworks import common as framework
from amdinfer_worker.frameworks.cuda_graphs import CudaGraphs
from amdinfer_worker.frameworks.torch_runtime import TorchRuntime
from amdinfer_worker.frameworks.torch_tensors import from_torch, is_text, to_torch
from amdinfer_worker.frameworks.torchscript import Script, compile_with_zentorch, load_script, numbered_places
from amdinfer_worker.loading.extras import installed, require
from amdinfer_worker.loading.files import model_file


class PyTorchWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        model_file(settings, ".pt")
        return framework.declare_tensors(settings, channels_first=True)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._torch = require("torch")
        self._declaration = declaration = self.declare(settings)
        self._runtime = TorchRuntime(settings)
        place = self._runtime.place  # Of the model; `device` is that of the arrays.
        names = [tensor.name for tensor in declaration.inputs]
        script = Script(load_script(model_file(settings, ".pt"), place), names)
        self._written = script.written
        self._module: Any = script
        self._outputs = [tensor.name for tensor in declaration.outputs]
        self._output_places = numbered_places(self._outputs)
        self._compiled: dict[tuple[Any, ...], Any] = {}
        has_text = any(tensor.dtype.hasobject for tensor in (*declaration.inputs, *declaration.outputs))
        is_plain = not has_text and not any(tensor.optional for tensor in declaration.inputs)
        has_run = framework.run_on_blanks(self, declaration)
        if (
            settings.flag("zentorch", True)
            and is_plain
            and has_run
            and place == "cpu"
            and installed("zentorch")
        ):
            with self._runtime.running():  # As in `run`, or the first request compiles again.
                self._compile()
        is_fixed = all(-1 not in tensor.dims[1:] for tensor in declaration.inputs)
        if settings.flag("cuda_graphs", True) and is_plain and is_fixed and place != "cpu":
            settings.config_field("optimization.cuda.graphs")  # Granted, whether or not it is asked for.
            self._torch.cuda.set_device(place)
            self._module = CudaGraphs(script)
        # Without CuPy the arrays stay on the host, and torch moves them.
        self.device = place if installed("cupy") and not has_text else "cpu"

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        with self._runtime.running():
            arguments = self._arguments(inputs)
            forward = self._compiled.get(_shapes(arguments), self._module) if self._compiled else self._module
            try:
                result = forward(*arguments)
            except (RuntimeError, self._torch.jit.Error) as error:
                # TorchScript puts its own traceback first and the cause last.
                cause = str(error).strip().rpartition("\n")[2]
                raise (WorkerError if "out of memory" in str(error) else BadInput)(cause) from None
            arrays = [from_torch(value, self.device) for value in self._declared(result)]
        return framework.as_declared(self._declaration, arrays, inputs)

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

    def _declared(self, result: Any) -> list[Any]:
        """The declared outputs: a dict's by name if it has them, and else by their numbers or in order."""
        if isinstance(result, dict):
            if result.keys() >= {*self._outputs}:
                return [result[name] for name in self._outputs]
            result = [*result.values()]
        values = result if isinstance(result, list | tuple) and not is_text(result) else [result]
        if max(self._output_places) >= len(values):
            raise WorkerError(f"the model gave {len(values)} outputs, which is too few for {self._outputs}")
        return [values[place] for place in self._output_places]


def _shapes(tensors: list[Any]) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors)


TritonPythonModel = triton_model(PyTorchWorker)
