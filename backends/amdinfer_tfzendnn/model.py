"""Runs a TensorFlow graph or SavedModel. TensorFlow itself finds AMD's zentf plug-in when it is installed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.frameworks import common as framework
from amdinfer_worker.frameworks.tensorflow_files import (
    SavedModel,
    brief_cause,
    import_frozen_graph,
    import_tensorflow,
    is_saved_model,
)
from amdinfer_worker.loading.batching import batch_delay, requested_batch_size
from amdinfer_worker.loading.cores import usable_cores
from amdinfer_worker.loading.files import existing_file, model_file, operator_libraries
from amdinfer_worker.loading.parameters import thread_count
from shm.caches import keep

# For each of amdinfer's two tensors, the parameter that names its node, and that parameter's default.
_DEFAULT_NODES = {"input": ("input_node", "input"), "output": ("output_node", "predict")}


class TensorFlowWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        path = _file(settings)
        if (settings.inputs and settings.outputs) or not is_saved_model(path):
            return framework.declare_tensors(settings, channels_first=False)
        saved = SavedModel(path, settings)
        inputs = settings.inputs or saved.tensors(saved.inputs)
        outputs = settings.outputs or saved.tensors(saved.outputs)
        return Declaration(inputs, outputs, requested_batch_size(settings), batch_delay(settings))

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tf = tf = import_tensorflow()
        self._declaration = declaration = self.declare(settings)
        for library in operator_libraries(settings):
            try:
                tf.load_op_library(library)
            except tf.errors.OpError as error:
                raise WorkerError(f"TensorFlow cannot load the operators in {library}: {error}") from None
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=_session_options(tf, settings))
        saved = SavedModel(path, settings) if is_saved_model(path := _file(settings)) else None
        with self._session.graph.as_default():
            if saved:
                saved.load(self._session)
            else:
                import_frozen_graph(path)
        self._feeds = {
            t.name: self._node(t.name, saved.inputs if saved else None) for t in declaration.inputs
        }
        self._fetches = [self._node(t.name, saved.outputs if saved else None) for t in declaration.outputs]
        self._calls: dict[tuple[str, ...], Any] = {}
        self._run_init_ops()
        framework.run_on_blanks(self, declaration)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        if (call := self._calls.get(names := tuple(inputs))) is None:
            feeds = [self._feeds[name] for name in names]
            call = keep(self._calls, names, self._session.make_callable(self._fetches, feeds))
        try:
            results = call(*(_as_fed(array, self._feeds[name]) for name, array in inputs.items()))
        except self._tf.errors.InvalidArgumentError as error:
            raise BadInput(brief_cause(error.message)) from None
        except ValueError as error:
            raise BadInput(str(error)) from None
        arrays = [np.asarray(result, object if isinstance(result, bytes) else None) for result in results]
        return framework.as_declared(self._declaration, arrays, inputs)

    def close(self) -> None:
        self._session.close()

    def _node(self, tensor_name: str, signature: Mapping[str, Any] | None) -> Any:
        """That of a signature's key. In a frozen graph: amdinfer's choice, else the one of the same name."""
        graph, names = self._session.graph, [tensor_name]
        if signature is not None:
            if tensor_name not in signature:
                raise WorkerError(
                    f"the config lists '{tensor_name}', but the signature has {sorted(signature)}"
                )
            names = [signature[tensor_name].name]
        elif tensor_name in _DEFAULT_NODES and not framework.stands_in_for_triton(self.settings):
            key, default = _DEFAULT_NODES[tensor_name]
            names = [chosen] if (chosen := self.settings.text(key, "")) else [default, tensor_name]
        for name in names:
            try:
                return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
            except (KeyError, ValueError):
                continue
        operations = graph.get_operations()
        placeholders = [operation.name for operation in operations if operation.type == "Placeholder"]
        raise WorkerError(
            f"the graph has no node {names[0]!r}; its inputs are {placeholders} and its last node is "
            f"{operations[-1].name!r}. Correct the config's tensors, or set 'input_node' and 'output_node'"
        )

    def _run_init_ops(self) -> None:
        if name := self.settings.text("TF_INIT_OPS_FILE", ""):
            try:
                for operation in json.loads(existing_file(self.settings, name).read_bytes())["init_ops"]:
                    self._session.run(self._session.graph.get_operation_by_name(operation))
            except (KeyError, TypeError, ValueError) as error:
                raise WorkerError(f'{name} must hold {{"init_ops": [names of nodes]}} ({error})') from None


def _file(settings: Settings) -> Path:
    return model_file(settings, ".pb", "model.graphdef", "model.savedmodel")


def _as_fed(array: np.ndarray, node: Any) -> np.ndarray:
    """A config has no scalars, and writes one as [1]."""
    return array.reshape(()) if array.shape == (1,) and node.shape.rank == 0 else array


def _session_options(tf: Any, settings: Settings) -> Any:
    options = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=thread_count(settings, "inter_op", "TF_NUM_INTER_THREADS"),
        intra_op_parallelism_threads=thread_count(settings, "intra_op", "TF_NUM_INTRA_THREADS")
        or usable_cores(),
        use_per_session_threads=settings.flag("TF_USE_PER_SESSION_THREADS"),
    )
    # Triton's levels are those of XLA: -1 is off, and 1 and 2 are on.
    options.graph_options.optimizer_options.global_jit_level = max(
        min(int(settings.config_field("optimization.graph.level") or 0), 2), -1
    )
    return options


TritonPythonModel = triton_model(TensorFlowWorker)
