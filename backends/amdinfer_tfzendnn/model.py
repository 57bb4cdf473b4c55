"""Runs a frozen TensorFlow graph. TensorFlow itself finds AMD's zentf plug-in when it is installed."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker, WorkerError, triton_model
from amdinfer_worker.frameworks import common as framework
from amdinfer_worker.loading.extras import require
from amdinfer_worker.loading.files import model_file
from amdinfer_worker.loading.parameters import bounded

# A graph that held one of these could read or write any file of the server, or call into its Python.
_FILE_OPERATION = re.compile(
    "File|Reader|Dataset|PyFunc|Save|Restore|Checkpoint|ImmutableConst|Remap|Debug|PrintV2|Skipgram|Unigram"
)
# For each of amdinfer's two tensors, the parameter that names its node, and that parameter's default.
_DEFAULT_NODES = {"input": ("input_node", "input"), "output": ("output_node", "predict")}


class TensorFlowWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        model_file(settings, ".pb")
        return framework.declare_tensors(settings, channels_first=False)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        self._tf = tf = require("tensorflow")
        self._declaration = declaration = self.declare(settings)
        graph = _read_graph(tf, model_file(settings, ".pb"))
        options = tf.compat.v1.ConfigProto(
            inter_op_parallelism_threads=bounded(settings, "inter_op", 0, 0, 1024),
            intra_op_parallelism_threads=bounded(settings, "intra_op", 0, 0, 1024),
        )
        feeds = [self._node(graph, tensor.name) for tensor in declaration.inputs]
        fetches = [self._node(graph, tensor.name) for tensor in declaration.outputs]
        self._session = tf.compat.v1.Session(graph=graph, config=options)
        self._call = self._session.make_callable(fetches, feeds)
        framework.run_on_blanks(self, declaration)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        try:
            results = self._call(*(inputs[tensor.name] for tensor in self._declaration.inputs))
        except self._tf.errors.InvalidArgumentError as error:
            raise BadInput(_cause(error.message)) from None
        except ValueError as error:
            raise BadInput(str(error)) from None
        return framework.as_declared(self._declaration, [np.asarray(result) for result in results], inputs)

    def close(self) -> None:
        self._session.close()

    def _node(self, graph: Any, tensor_name: str) -> Any:
        """The node named by amdinfer's parameter, else by amdinfer's default, else by the tensor itself."""
        names = [tensor_name]
        if tensor_name in _DEFAULT_NODES:
            key, default = _DEFAULT_NODES[tensor_name]
            parameters = self.settings.parameters
            names = [parameters[key]] if key in parameters else [default, tensor_name]
        for name in names:
            try:
                return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
            except (KeyError, ValueError):
                continue
        operations = graph.get_operations()
        placeholders = [operation.name for operation in operations if operation.type == "Placeholder"]
        raise WorkerError(
            f"the graph has no node {names[0]!r}; its inputs are {placeholders} and its last node is "
            f"{operations[-1].name!r}. Set the parameters 'input_node' and 'output_node'"
        )


def _read_graph(tf: Any, path: Path) -> Any:
    from google.protobuf.message import DecodeError

    graph, definition = tf.Graph(), tf.compat.v1.GraphDef()
    try:
        definition.ParseFromString(path.read_bytes())
        if not definition.node:
            raise ValueError("it has no nodes")
        _refuse_file_access(definition)
        with graph.as_default():
            tf.import_graph_def(definition, name="")
    except (DecodeError, ValueError, tf.errors.OpError) as error:
        raise WorkerError(
            f"{path.name} is not a frozen TensorFlow graph ({error}); "
            "freeze a SavedModel with convert_variables_to_constants_v2"
        ) from None
    return graph


def _refuse_file_access(definition: Any) -> None:
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    for node in (node for body in bodies for node in body):
        if _FILE_OPERATION.search(node.op):
            raise WorkerError(
                f"the graph's node {node.name!r} is a {node.op}, which reaches outside the graph; "
                "freeze only the part between the input and output nodes"
            )


def _cause(message: str) -> str:
    """TensorFlow's message without the Python stack that it adds."""
    lines = (line.strip() for line in message.partition("Original stack trace")[0].splitlines())
    return " ".join(line for line in lines if line and not line.startswith("File "))


TritonPythonModel = triton_model(TensorFlowWorker)
