"""What the operators of an ONNX file say about rows and shapes, where a trial run could be misled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

# Whether these mix rows, and what shapes they give, depends on values that a trial run may never meet.
_VALUE_DEPENDENT = frozenset({"If", "Loop", "Scan", "NonZero", "Unique", "Compress", "NonMaxSuppression"})
# These take one scale from a whole batch, so a neighbour's row would move an answer slightly.
_BATCH_SCALED = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
# These leave a short axis as it is and cut a long one.
_CLAMPING = frozenset({"Slice", "TopK"})
_ALONG_AN_AXIS = frozenset({"ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "TopK"})


@dataclass(frozen=True)
class Operators:
    may_mix_rows: bool
    may_change_sizes: bool
    """Whether an output's axis could follow an input's in a trial, and not for other sizes or values."""


def read_operators(source: Path | bytes) -> Operators:
    graph = onnx.load_from_string(source if isinstance(source, bytes) else source.read_bytes()).graph
    value_dependent = any(node.op_type in _VALUE_DEPENDENT for node in _fed_nodes(graph, by_shapes=True))
    constants = _small_constants(graph)
    fed = list(_fed_nodes(graph, by_shapes=False))
    return Operators(
        may_mix_rows=value_dependent or any(_spans_rows(node, constants) for node in fed),
        may_change_sizes=value_dependent or any(node.op_type in _CLAMPING for node in fed),
    )


def _fed_nodes(graph: onnx.GraphProto, *, by_shapes: bool) -> Iterator[onnx.NodeProto]:
    """The nodes that the inputs' values reach, and if `by_shapes` also those that only their shapes reach."""
    fed = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        # A subgraph may use any tensor without listing it.
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if has_subgraph or not fed.isdisjoint(node.input):
            yield node
            if by_shapes or node.op_type not in ("Shape", "Size"):
                fed.update(filter(None, node.output))


def _small_constants(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """The constants that could be lists of axes."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return {
        name: onnx.numpy_helper.to_array(tensor).ravel().tolist()
        for name, tensor in tensors.items()
        if tensor.data_type == onnx.TensorProto.INT64
        and np.prod(tensor.dims) <= 16
        and not tensor.external_data
    }


def _spans_rows(node: onnx.NodeProto, constants: dict[str, list[int]]) -> bool:
    """Whether a node works along the first axis. A later step could hide that from a trial run."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type.startswith("Reduce") or node.op_type in ("CumSum", "Slice"):
        place = 3 if node.op_type == "Slice" else 1
        given = constants.get(node.input[place], []) if len(node.input) > place else []
        axes = attributes["axes"].ints if "axes" in attributes else given
        return not axes or 0 in axes
    if node.op_type in _ALONG_AN_AXIS:
        return attributes["axis"].i == 0 if "axis" in attributes else node.op_type.startswith("Arg")
    return node.op_type in _BATCH_SCALED
