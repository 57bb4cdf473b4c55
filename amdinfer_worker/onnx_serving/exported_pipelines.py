"""Rewrites, in memory, the parts of a scikit-learn or boosted-tree export that could not be served."""

from __future__ import annotations

import locale
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import helper

from model_runtime import ModelFileError


def servable(path: Path, wanted: Sequence[str]) -> bytes:
    """Drop the outputs that are not `wanted`, if any are, and give a classifier's scores as a matrix."""
    try:
        model = onnx.load(path, format="protobuf")
        _undo_zip_maps(model.graph)
        _replace_absent_locale(model.graph)
        if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
            model.opset_import.add(domain="", version=13)  # For Identity.
        outputs = model.graph.output
        if {*wanted} & {output.name for output in outputs}:
            for unwanted in [output for output in outputs if output.name not in wanted]:
                outputs.remove(unwanted)
        return bytes(model.SerializeToString())
    except (OSError, ValueError, DecodeError, EncodeError, onnx.checker.ValidationError) as error:
        raise ModelFileError(f"cannot read '{path}': {error}") from error


def class_labels(path: Path) -> list[str]:
    """The classes of an exported scikit-learn or boosted-tree classifier, in the order of its scores."""
    for node in reversed(onnx.load(path, format="protobuf", load_external_data=False).graph.node):
        if labels := _labels_of(node):
            return labels
    return []


def _undo_zip_maps(graph: onnx.GraphProto) -> None:
    """Exporters end a classifier with a ZipMap, which turns each row of scores into a dict."""
    outputs = {output.name: output for output in graph.output}
    for node in graph.node:
        names = _copies(graph, node.output[0]) if node.op_type == "ZipMap" else set()
        if names & outputs.keys():
            matrix = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(_labels_of(node))])
            for value in (*graph.output, *graph.value_info):
                if value.name in names:
                    value.type.CopyFrom(matrix)
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))


def _replace_absent_locale(graph: onnx.GraphProto) -> None:
    """A text pipeline changes case in en_US.UTF-8 unless told otherwise. Containers often lack it."""
    before = locale.setlocale(locale.LC_COLLATE)
    try:
        locale.setlocale(locale.LC_COLLATE, "en_US.UTF-8")
    except locale.Error:
        for node in graph.node:
            if node.op_type == "StringNormalizer" and not any(
                each.name == "locale" for each in node.attribute
            ):
                node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
    finally:
        locale.setlocale(locale.LC_COLLATE, before)


def _copies(graph: onnx.GraphProto, name: str) -> set[str]:
    names = {name}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in names:
            names.add(node.output[0])
    return names


def _labels_of(node: onnx.NodeProto) -> list[str]:
    for attribute in node.attribute:
        if attribute.name.startswith("classlabels_"):
            return [*(text.decode(errors="replace") for text in attribute.strings), *map(str, attribute.ints)]
    return []
