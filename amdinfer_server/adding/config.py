"""Writes a config.pbtxt that people can read and edit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format, text_encoding, text_format
from tritonclient.grpc import model_config_pb2

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.configs import MAX_CONFIG_BYTES


def config_text(config: Mapping[str, Any]) -> str:
    """`config` is in Triton's JSON form. It has no name, so that the folder can be renamed."""
    message = json_format.ParseDict(dict(config), model_config_pb2.ModelConfig())
    return str(text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True))


def with_notes(text: str, notes: Mapping[str, str]) -> str:
    """Add parameters at the end, where they beat any of the same name, and leave the rest as it is."""
    for key, note in notes.items():
        lines = (text_encoding.CEscape(line, as_utf8=True) for line in note.splitlines(True) or [""])
        value = "".join(f'    "{line}"\n' for line in lines)
        text = f'{text.rstrip()}\nparameters {{\n  key: "{key}"\n  value {{ string_value:\n{value}  }}\n}}\n'
    if notes and len(text.encode()) > MAX_CONFIG_BYTES // 2:  # The server may write it another way.
        raise InvalidRequest(
            f"these labels do not fit in the config ({MAX_CONFIG_BYTES // 2:,} bytes); "
            "give --labels to `amdinfer infer` instead"
        )
    return text.lstrip("\n") if notes else text
