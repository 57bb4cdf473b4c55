"""`ModelRunner`: run a model on the caller's memory, at once or through a queue."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from model_runtime._core.contract import Contract, Feeds, snapshot
from model_runtime._core.cuda import CudaArray
from model_runtime._core.memory import InputMemoryView, OutputMemory, TensorMemory
from model_runtime._devices.direct import DirectRuns
from model_runtime._errors import InvalidTensorError, warn_changed_ipu_options
from model_runtime._runner.batching import Batching
from model_runtime._runner.config import IPU_ONLY, NO_BATCHING, ModelRunnerConfig, check_config
from model_runtime._runner.data_desc import DataDesc, describe
from model_runtime._runner.futures import futures_for
from model_runtime._runner.replica import Replica
from model_runtime._runner.scheduler import Scheduler
from model_runtime.popef import Model, ModelSource, as_model

Tensors = Mapping[str, Any]
_INTEGERS = (int, np.integer)


class ModelRunner:
    """Runs an ONNX model. Threads may share a runner; with `thread_safe` their runs also overlap.

    Tensors are given by name, in an `InputMemoryView` or any mapping of contiguous arrays or buffers.
    They are not copied, so leave them unchanged until the request has finished.
    """

    def __init__(
        self,
        model: ModelSource | None = None,
        config: ModelRunnerConfig | None = None,
        *,
        popef_path: ModelSource | None = None,
        popef_paths: ModelSource | None = None,
    ) -> None:
        config = config or ModelRunnerConfig()
        check_config(config)
        warn_changed_ipu_options(config, IPU_ONLY)
        self._model = as_model(model, popef_path, popef_paths)
        frozen = _freeze(self._model, config)
        self._inputs = [spec for spec in self._model.inputs if spec.name not in frozen]
        self._output_names = [spec.name for spec in self._model.outputs]

        inputs, outputs = self._inputs, list(self._model.outputs)
        optional = [spec for spec in self._model.weights if spec.name not in frozen]
        self._batching = None
        if config.batching_dim != NO_BATCHING:
            self._batching = batching = Batching(config.batching_dim, inputs, outputs, config.max_batch_size)
            inputs, outputs = list(map(batching.relax, inputs)), list(map(batching.relax, outputs))
            optional = []  # Requests that share a batch cannot each have their own weights.
        self._contract = Contract(inputs, outputs, optional, strict=config.validate_io_params)

        self._replicas: dict[int, Replica] = {}
        self._schedulers: dict[int, Scheduler] = {}
        try:
            for replica_id in range(config.replication_factor):
                replica = self._replicas[replica_id] = Replica(self._model, config, replica_id, frozen)
                self._schedulers[replica_id] = Scheduler(replica.run, self._batching, config)
                weakref.finalize(self, self._schedulers[replica_id].stop)
        except BaseException:
            self.close()
            raise

    def execute(
        self, input_data: Tensors, output_data: Tensors | int | None = None, replica_id: int = 0
    ) -> Any:
        """Run the model and return its outputs, or write them all into `output_data` and return None.

        The outputs are an `OutputMemory` for an `InputMemoryView`, and a dict of arrays otherwise.
        """
        if output_data is not None:
            if not isinstance(output_data, _INTEGERS):
                if len(output_data) < len(self._output_names):
                    raise self._missing_outputs(output_data)
                self.executeInto(input_data, output_data, replica_id)
                return None
            replica_id = int(output_data)
        results = self.executeInto(input_data, None, replica_id)
        if type(input_data) is dict or not isinstance(input_data, InputMemoryView):
            return results
        return OutputMemory(zip(results, map(TensorMemory._owning, results.values()), strict=False))

    def executeInto(
        self, input_data: Tensors, output_data: Tensors | None, replica_id: int = 0
    ) -> dict[str, Any]:
        """Return every output as an array: in `output_data` if it has that name, else in new memory."""
        replica = self._replicas.get(replica_id)
        if replica is None:
            raise self._no_such_replica(replica_id)
        feeds, targets = self._contract.check(input_data, output_data)
        if self._batching is None:
            results = replica.run(feeds, targets)
        else:
            results = self._schedulers[replica_id].submit(feeds, targets).result()
        if output_data and replica.device.kind == "cuda":
            results.update({name: output_data[name] for name in targets if type(results[name]) is CudaArray})
        return results

    def executeAsync(
        self, input_data: Tensors, output_data: Tensors | int | None = None, replica_id: int = 0
    ) -> Any:
        """Queue a request, and return a future for each output, by name.

        Unsuitable memory is refused here; an error in the run is raised by the futures. The call
        waits while the replica's queue is full.
        """
        if isinstance(output_data, _INTEGERS):
            replica_id, output_data = int(output_data), None
        if replica_id not in self._schedulers:
            raise self._no_such_replica(replica_id)
        if output_data is not None and len(output_data) < len(self._output_names):
            raise self._missing_outputs(output_data)
        outcome = self._schedulers[replica_id].submit(*self._contract.check(input_data, output_data))
        views = isinstance(input_data, InputMemoryView)
        return futures_for(outcome, self._output_names, views=views, preallocated=output_data is not None)

    def getExecuteInputs(self) -> list[DataDesc]:
        """The inputs that each request must give."""
        return [describe(spec) for spec in self._inputs]

    def getExecuteOutputs(self) -> list[DataDesc]:
        return [describe(spec) for spec in self._model.outputs]

    def getModelInputs(self) -> list[DataDesc]:
        """All inputs, with those that are frozen and those that have a value in the file."""
        weights = [describe(spec, stored=True) for spec in self._model.weights]
        return [describe(spec) for spec in self._model.inputs] + weights

    def getModelOutputs(self) -> list[DataDesc]:
        return self.getExecuteOutputs()

    def close(self) -> None:
        """Finish the queued requests, then free the model and the devices that the runner took itself."""
        for scheduler in self._schedulers.values():
            scheduler.stop()
        for scheduler in self._schedulers.values():
            scheduler.join()
        for replica in self._replicas.values():
            replica.close()

    def __enter__(self) -> ModelRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ModelRunner({self._model!r}, devices={[each.device for each in self._replicas.values()]})"

    def _direct_runs(self) -> DirectRuns | None:
        return self._replicas[0].direct_runs()

    def _no_such_replica(self, replica_id: int) -> ValueError:
        return ValueError(f"replica_id is {replica_id!r}; this runner has 0 to {len(self._replicas) - 1}")

    def _missing_outputs(self, given: Tensors) -> InvalidTensorError:
        missing = [name for name in self._output_names if name not in given]
        return InvalidTensorError(f"no memory for outputs {missing}; give it, or call executeInto")


def _freeze(model: Model, config: ModelRunnerConfig) -> Feeds:
    contract = Contract((*model.inputs, *model.weights), (), strict=config.validate_io_params)
    return snapshot({name: contract.check_input(name, data) for name, data in config.frozen_inputs.items()})
