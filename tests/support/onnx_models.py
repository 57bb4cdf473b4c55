"""Small ONNX files, written in ONNX's text format."""

import onnx
import onnx.parser

DOUBLE = "(float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"


def write_onnx(folder, graph, name="model.onnx", *, opset=17, **save_options):
    """`graph` is "(inputs) => (outputs) { nodes }"."""
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(
        f'<ir_version: {8 if opset < 19 else 9}, opset_import: ["": {opset}]> graph {graph}'
    )
    for tensor in model.graph.initializer:  # Only raw data can be moved to a file of its own.
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, folder / name, **save_options)
    return folder / name
