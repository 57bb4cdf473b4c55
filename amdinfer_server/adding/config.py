"""Writes a config.pbtxt that people can read and edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import json_format, text_encoding, text_format
from tritonclient.grpc import model_config_pb2

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.inputs import hints
from amdinfer_server.repository.configs import MAX_CONFIG_BYTES


def config_text(config: Mapping[str, Any], labels: Sequence[str]) -> str:
    """`config` is in Triton's JSON form. It has no name, so that the folder can be renamed."""
    message = json_format.ParseDict(dict(config), model_config_pb2.ModelConfig())
    text = str(text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True))
    if labels:
        one_line_each = (text_encoding.CEscape(" ".join(label.split()), as_utf8=True) for label in labels)
        lines = "".join(f'    "{label}\\n"\n' for label in one_line_each)
        text += f'parameters {{\n  key: "{hints.CLASS_NAMES}"\n  value {{ string_value:\n{lines}  }}\n}}\n'
    if len(text.encode()) > MAX_CONFIG_BYTES // 2:  # Leaves room for the server to write it another way.
        raise InvalidRequest(
            f"these labels do not fit in a config ({MAX_CONFIG_BYTES // 2:,} bytes); "
            "give --labels to `amdinfer infer` instead"
        )
    return text
