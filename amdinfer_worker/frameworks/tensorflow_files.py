"""Reads TensorFlow's frozen graphs and SavedModels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from amdinfer_worker import Settings, Tensor, WorkerError
from amdinfer_worker.loading.extras import require

# A graph that held one of these could read or write any file of the server, or call into its Python.
_FILE_OPERATION = re.compile(
    "File|Reader|Dataset|PyFunc|Save|Restore|Checkpoint|ImmutableConst|Remap|Debug|PrintV2|Skipgram|Unigram"
)
_READS_ITS_OWN_FILES = re.compile("Restore(V2)?|InitializeTableFromTextFile(V2)?|ShardedFilename")


def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return require("tensorflow")


def is_saved_model(path: Path) -> bool:
    """amdinfer calls a frozen graph saved_model.pb too. Only a SavedModel starts with a version number."""
    with path.open("rb") as file:
        return path.name == "saved_model.pb" and file.read(1) == b"\x08"


def import_frozen_graph(path: Path) -> None:
    """Into the default graph."""
    tf = import_tensorflow()
    definition = tf.compat.v1.GraphDef()
    try:
        definition.ParseFromString(path.read_bytes())
        if not definition.node:
            raise ValueError("it has no nodes")
        bodies = [definition.node, *(function.node_def for function in definition.library.function)]
        _refuse_file_access(node for body in bodies for node in body)
        tf.import_graph_def(definition, name="")
    except (DecodeError, ValueError, tf.errors.OpError) as error:
        raise WorkerError(
            f"{path.name} is not a frozen TensorFlow graph ({error}); give a GraphDef or a SavedModel"
        ) from None


class SavedModel:
    """One signature of a SavedModel, chosen by Triton's parameters. Its tensors go by their keys."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._tf, self._folder = import_tensorflow(), path.parent
        saved = require("tensorflow.core.protobuf.saved_model_pb2").SavedModel()
        try:
            saved.ParseFromString(path.read_bytes())
        except DecodeError:
            raise WorkerError(f"{path.name} is cut short or damaged; copy it again") from None
        graphs = {",".join(sorted(each.meta_info_def.tags)): each for each in saved.meta_graphs}
        self._meta = _chosen(graphs, settings, "TF_GRAPH_TAG", "serve")
        signatures = {key: each for key, each in self._meta.signature_def.items() if not key.startswith("__")}
        signature = _chosen(signatures, settings, "TF_SIGNATURE_DEF", "serving_default")
        self.inputs, self.outputs = signature.inputs, signature.outputs

    def tensors(self, side: Mapping[str, Any]) -> list[Tensor]:
        found = []
        for key, info in sorted(side.items()):
            if info.tensor_shape.unknown_rank or not info.name:
                raise WorkerError(
                    f"the SavedModel gives no shape for '{key}'; list its tensors in the config"
                )
            dtype = np.dtype(self._tf.as_dtype(info.dtype).as_numpy_dtype)
            found.append(Tensor(key, dtype, [axis.size for axis in info.tensor_shape.dim]))
        return found

    def load(self, session: Any) -> None:
        meta = self._meta
        _refuse_file_access(_needed(meta.graph_def, [info.name for info in self.outputs.values()]))
        starters = [meta.saver_def.restore_op_name]
        for key, signature in meta.signature_def.items():
            starters += [info.name for info in signature.outputs.values() if key.startswith("__")]
        for key in {"saved_model_main_op", "legacy_init_op"} & {*meta.collection_def}:
            starters += meta.collection_def[key].node_list.value
        at_load = _needed(meta.graph_def, starters)
        _refuse_file_access(node for node in at_load if not _READS_ITS_OWN_FILES.fullmatch(node.op))
        try:
            self._tf.compat.v1.saved_model.load(session, meta.meta_info_def.tags, str(self._folder))
        except (OSError, ValueError, RuntimeError, self._tf.errors.OpError) as error:
            raise WorkerError(f"TensorFlow cannot load the SavedModel: {brief_cause(str(error))}") from None


def brief_cause(message: str) -> str:
    """TensorFlow's message without the Python stack that it adds."""
    lines = (line.strip() for line in message.partition("Original stack trace")[0].splitlines())
    return " ".join(line for line in lines if line and not line.startswith("File "))


def _chosen(choices: Mapping[str, Any], settings: Settings, key: str, usual: str) -> Any:
    name = settings.text(key, "").strip() or (next(iter(choices)) if len(choices) == 1 else usual)
    if name not in choices:
        raise WorkerError(
            f"the SavedModel has no {name!r}; set the parameter {key} to one of {sorted(choices)}"
        )
    return choices[name]


def _needed(definition: Any, tensors: Iterable[str]) -> Iterator[Any]:
    """The nodes that run for these tensors. Every SavedModel also has others, which save it."""
    nodes = {node.name: node for node in definition.node}
    functions = {function.signature.name: function for function in definition.library.function}

    def with_callees(node: Any) -> Iterator[Any]:
        yield node
        called = (each.name for value in node.attr.values() for each in (value.func, *value.list.func))
        for name in (node.op, *called):
            if function := functions.pop(name, None):
                for inner in function.node_def:
                    yield from with_callees(inner)

    waiting = list(tensors)
    while waiting:
        if node := nodes.pop(waiting.pop().lstrip("^").partition(":")[0], None):
            waiting += node.input
            yield from with_callees(node)


def _refuse_file_access(nodes: Iterable[Any]) -> None:
    for node in nodes:
        if _FILE_OPERATION.search(node.op):
            raise WorkerError(
                f"the graph's node {node.name!r} is a {node.op}, which reaches outside the graph; "
                "export only the part between the input and output nodes"
            )
