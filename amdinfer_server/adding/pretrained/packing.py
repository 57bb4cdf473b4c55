"""Rewrites a text model's graph so that its dense layers skip the padding.

Every step that treats each token alone runs on one matrix of the kept tokens. Only the others, such as
attention, see `[batch, tokens, width]`. On a matrix, ONNX Runtime also folds each bias into its product, and
leaves out its SkipLayerNormalization, which on a CPU is several times slower than the steps that it replaces.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from amdinfer_worker.pretrained import packed
from amdinfer_worker.pretrained.recipe import GRAPH_FILE

_FOR_EACH_VALUE = ("Add", "Sub", "Mul", "Div", "Gelu", "Relu", "Erf", "Tanh", "Sigmoid")


def write_packed_graph(folder: Path) -> None:
    """It shares the weights' file with the plain graph. Nothing is written if no layer can be packed."""
    model = onnx.load(folder / GRAPH_FILE, load_external_data=False)
    # A branch or a loop reads values that are not among its node's inputs.
    has_branches = any(each.HasField("g") for node in model.graph.node for each in node.attribute)
    if not has_branches and _Packer(model.graph).rewrite():
        (folder / packed.GRAPH_FILE).write_bytes(model.SerializeToString())


class _Packer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._weight_ranks = {weight.name: len(weight.dims) for weight in graph.initializer}
        shapes = {
            value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for value in (*graph.value_info, *graph.input, *graph.output)
        }
        self._axes = shapes["input_ids"]
        self._widths = {
            name: shape[-1]
            for name, shape in shapes.items()
            if shape[:-1] == self._axes and isinstance(shape[-1], int) and shape[-1]
        }
        """Of each value that has a vector for each token."""
        self._nodes: list[onnx.NodeProto] = []
        self._matrices: dict[str, str] = {}
        self._only_packed: set[str] = set()

    def rewrite(self) -> bool:
        graph = self._graph
        for node in graph.node:
            if self._takes_matrices(node):
                node.input[:] = [self._packed(name) if name in self._widths else name for name in node.input]
                self._only_packed.add(result := node.output[0])
                node.output[0] = self._matrices[result] = f"{result}.packed"
            else:
                for name in node.input:
                    self._spread(name)
            self._nodes.append(node)
        for output in graph.output:
            self._spread(output.name)
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        for name, axes in ((packed.KEPT, ["kept_tokens"]), (packed.PLACES, self._axes)):
            graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, axes))
        return bool(self._matrices)

    def _takes_matrices(self, node: onnx.NodeProto) -> bool:
        if node.domain or len(node.output) != 1 or node.output[0] not in self._widths:
            return False
        if node.op_type == "MatMul":
            return node.input[0] in self._widths and self._weight_ranks.get(node.input[1]) == 2
        is_for_each_token = node.op_type in _FOR_EACH_VALUE or (
            node.op_type == "LayerNormalization"
            and all(a.i == -1 for a in node.attribute if a.name == "axis")
        )
        # Only a dense layer starts a matrix, so a product with the mask still puts zeros in the padding.
        others = {self._weight_ranks.get(name) for name in node.input if name not in self._matrices}
        return is_for_each_token and others <= {0, 1}

    def _packed(self, name: str) -> str:
        if name not in self._matrices:
            shape, rows, self._matrices[name] = (f"{name}.{part}" for part in ("shape", "rows", "packed"))
            self._graph.initializer.append(numpy_helper.from_array(np.array([-1, self._widths[name]]), shape))
            self._nodes.append(helper.make_node("Reshape", [name, shape], [rows]))
            self._nodes.append(helper.make_node("Gather", [rows, packed.KEPT], [self._matrices[name]]))
        return self._matrices[name]

    def _spread(self, name: str) -> None:
        if name in self._only_packed:
            self._only_packed.remove(name)
            self._nodes.append(helper.make_node("Gather", [self._matrices[name], packed.PLACES], [name]))
