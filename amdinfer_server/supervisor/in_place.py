"""The config with which Triton replaces a model's instances and keeps the rest."""

from __future__ import annotations

import itertools
from pathlib import Path

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from amdinfer_server.repository.folders import CONFIG

_numbers = itertools.count(1)


def config_for_new_instances(folder: Path) -> str | None:
    """As JSON. None for a remote model, for one with sequences, and if we would lose a field."""
    if not folder.is_dir():
        return None
    try:
        text = (folder / CONFIG).read_bytes() if (folder / CONFIG).exists() else ""
        config = text_format.Parse(text, model_config_pb2.ModelConfig())
    except (OSError, ValueError, text_format.ParseError):
        return None
    if config.HasField("sequence_batching"):  # Each open sequence would stay with the dead instance.
        return None
    # Triton keeps the instances of a group that is as it was. Only TensorRT reads this field.
    for group in config.instance_group or [config.instance_group.add()]:
        group.secondary_devices.add(device_id=next(_numbers))
    return str(json_format.MessageToJson(config, preserving_proto_field_name=True))
