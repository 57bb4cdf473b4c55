"""Runs a TorchScript model, on the CPU (through zentorch when it is installed) or on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.frameworks import common as framework
from amdinfer_worker.frameworks.cuda_graphs import CudaGraphs
from amdinfer_worker.frameworks.torchscript import (
    choose_device,
    compile_with_zentorch,
    load_script,
    written_inputs,
)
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
        self._place = choose_device(settings)  # Of the model; `device` is that of the arrays.
        self._module = load_script(model_file(settings, ".pt"), self._place)
        self._written = written_inputs(self._module, [tensor.name for tensor in declaration.inputs])
        self._compiled: dict[tuple[Any, ...], Any] = {}
        has_run = framework.run_on_blanks(self, declaration)
        if has_run and self._place == "cpu" and settings.flag("zentorch", True) and installed("zentorch"):
            with self._torch.inference_mode():  # As in `run`, or the first request compiles again.
                self._compile()
        fixed = all(-1 not in tensor.dims[1:] for tensor in declaration.inputs)
        if self._place != "cpu" and fixed and settings.flag("cuda_graphs", True):
            self._torch.cuda.set_device(self._place)
            self._module = CudaGraphs(self._module)
        # Without CuPy the arrays stay on the host, and torch moves them.
        self.device = self._place if installed("cupy") else "cpu"

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        torch = self._torch
        with torch.inference_mode():
            arguments = self._arguments(inputs)
            forward = self._compiled.get(_shapes(arguments), self._module)
            try:
                result = forward(*arguments)
            except (RuntimeError, torch.jit.Error) as error:
                # TorchScript puts its own traceback first and the cause last.
                cause = str(error).strip().rpartition("\n")[2]
                raise (WorkerError if "out of memory" in str(error) else BadInput)(cause) from None
            arrays = [self._to_array(tensor) for tensor in self._tensors_of(result)]
        return framework.as_declared(self._declaration, arrays, inputs)

    def _compile(self) -> None:
        """Compiling takes many seconds for each shape, so it is done now, for one row and a full batch."""
        for rows in {1, self._declaration.max_batch_size or 1}:
            arguments = self._arguments(framework.blank_inputs(self._declaration, rows) or {})
            self._compiled[_shapes(arguments)] = compile_with_zentorch(self._module, arguments)

    def _arguments(self, inputs: Arrays) -> list[Any]:
        """Tensors over the caller's memory, but copies of those that the model would change."""
        return [
            self._to_tensor(inputs[tensor.name]).to(self._place, copy=tensor.name in self._written)
            for tensor in self._declaration.inputs
        ]

    def _to_tensor(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self._torch.from_numpy(array if array.flags.writeable else np.asarray(_Unlocked(array)))
        return self._torch.from_dlpack(array)

    def _to_array(self, tensor: Any) -> Any:
        if self.device == "cpu":
            return tensor.detach().cpu().numpy()
        import cupy

        return cupy.from_dlpack(tensor.detach().to(self._place))

    def _tensors_of(self, result: Any) -> list[Any]:
        """The declared outputs: a dict's by name or else in order, and a tuple's first ones."""
        names = [tensor.name for tensor in self._declaration.outputs]
        if isinstance(result, dict):
            result = [result[name] for name in names] if result.keys() >= {*names} else [*result.values()]
        tensors = [*result[: len(names)]] if isinstance(result, list | tuple) else [result]
        if not all(isinstance(tensor, self._torch.Tensor) for tensor in tensors):
            raise WorkerError("the model must return a tensor, or a tuple, list or dict of tensors")
        return tensors


class _Unlocked:
    """Presents a read-only array as writable: torch has no read-only tensors, and warns of such arrays."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def _shapes(tensors: list[Any]) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors)


TritonPythonModel = triton_model(PyTorchWorker)
