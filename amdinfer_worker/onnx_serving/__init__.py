"""Serves ONNX files: what the onnxruntime, migraphx, xmodel and resnet50 workers share."""
