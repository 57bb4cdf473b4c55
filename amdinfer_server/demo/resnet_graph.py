"""Builds an ONNX graph from the weights of a Hugging Face bottleneck ResNet, with no need of torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from amdinfer_worker.media.imagenet import SIDE

INPUT = "pixel_values"
OUTPUT = "logits"
_NORM_EPSILON = 1e-5


class _Layers:
    """Collects nodes. Each method takes the name of its input and returns the name of its output."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def apply(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, name: str, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value.astype(np.float32), name))
        return name

    def convolution(self, x: str, layer: str, stride: int = 1) -> str:
        """A convolution with the batch normalisation that follows it folded in."""
        kernel = self._weights[f"{layer}.convolution.weight"]
        gain, shift, mean, variance = (
            self._weights[f"{layer}.normalization.{part}"].astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + _NORM_EPSILON)
        return self.apply(
            "Conv",
            x,
            self.constant(f"{layer}.weight", kernel * scale[:, None, None, None]),
            self.constant(f"{layer}.bias", shift - mean * scale),
            strides=[stride] * 2,
            pads=[kernel.shape[-1] // 2] * 4,
        )

    def bottleneck(self, x: str, block: str, stride: int) -> str:
        y = self.apply("Relu", self.convolution(x, f"{block}.layer.0"))
        y = self.apply("Relu", self.convolution(y, f"{block}.layer.1", stride))
        y = self.convolution(y, f"{block}.layer.2")
        if f"{block}.shortcut.convolution.weight" in self._weights:
            x = self.convolution(x, f"{block}.shortcut", stride)
        return self.apply("Relu", self.apply("Add", y, x))


def build(weights: Mapping[str, np.ndarray], depths: Sequence[int]) -> onnx.ModelProto:
    """Return a model from normalised RGB images, `[batch, 3, 224, 224]`, to logits."""
    layers = _Layers(weights)
    x = layers.apply("Relu", layers.convolution(INPUT, "resnet.embedder.embedder", stride=2))
    x = layers.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            x = layers.bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{block}", stride)
    x = layers.apply("Flatten", layers.apply("GlobalAveragePool", x))
    head = [layers.constant(name, weights[name]) for name in ("classifier.1.weight", "classifier.1.bias")]
    layers.apply("Gemm", x, *head, output=OUTPUT, transB=1)

    classes = len(weights["classifier.1.bias"])
    graph = helper.make_graph(
        layers.nodes,
        "resnet",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", classes])],
        layers.constants,
    )
    # The onnx package defaults to its newest format, which an older ONNX Runtime would refuse.
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
