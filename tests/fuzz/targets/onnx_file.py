"""Our own walk through an ONNX file's protobuf, which steps over the weights."""

import contextlib

from onnx import TensorProto, helper

from model_runtime import ModelFileError
from model_runtime._core import onnx_file as _onnx_file


def _model():
    x, w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xwy")
    weights = helper.make_tensor("w", TensorProto.FLOAT, [1, 2], [1, 2])
    weights.external_data.add(key="location", value="weights.bin")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "add", [x, w], [y], [weights])
    return helper.make_model(graph).SerializeToString()


SEEDS = [_model()]


def check(data):
    # `read_declared` turns these into ModelFileError, after a detour through ONNX's own shape inference.
    with contextlib.suppress(ModelFileError, ValueError, IndexError, _onnx_file._Undeclared):
        assert _onnx_file._parse(data).outputs
