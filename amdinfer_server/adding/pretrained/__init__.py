"""Exports a Hugging Face model's safetensors to ONNX. Only `exporter` and what it imports use torch."""
