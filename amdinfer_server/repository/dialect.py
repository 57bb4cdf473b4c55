"""What amdinfer's configs ask for. Its config.pbtxt shares only its name and its syntax with Triton's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from amdinfer_server.errors import InvalidRequest

PLATFORMS = {
    "tensorflow_graphdef": ("tfzendnn", ".pb"),
    "pytorch_torchscript": ("ptzendnn", ".pt"),
    "onnx_onnxv1": ("migraphx", ".onnx"),
    "migraphx_mxr": ("migraphx", ".mxr"),
    "vitis_xmodel": ("xmodel", ".xmodel"),
    "amdinfer_cpp": ("cplusplus", ".so"),
}
"""The worker for each platform, and the suffix of its model file."""

_SCHEMA = """
name: "amdinfer_config.proto"
message_type {
  name: "Tensor"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "datatype" number: 2 type: TYPE_STRING }
  field { name: "shape" number: 3 type: TYPE_INT64 label: LABEL_REPEATED }
}
message_type {
  name: "Value"
  oneof_decl { name: "choice" }
  field { name: "bool_param" number: 1 type: TYPE_BOOL oneof_index: 0 }
  field { name: "int64_param" number: 2 type: TYPE_INT64 oneof_index: 0 }
  field { name: "string_param" number: 3 type: TYPE_STRING oneof_index: 0 }
  field { name: "double_param" number: 4 type: TYPE_DOUBLE oneof_index: 0 }
}
message_type {
  name: "Parameter"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Value" }
}
message_type {
  name: "Config"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "versions" number: 2 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "platform" number: 3 type: TYPE_STRING }
  field { name: "inputs" number: 4 type: TYPE_MESSAGE type_name: ".Tensor" label: LABEL_REPEATED }
  field { name: "outputs" number: 5 type: TYPE_MESSAGE type_name: ".Tensor" label: LABEL_REPEATED }
  field { name: "parameters" number: 6 type: TYPE_MESSAGE type_name: ".Parameter" label: LABEL_REPEATED }
}
"""


class StepTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    id: str = ""


class Step(NamedTuple):
    """One model of a config."""

    name: str
    platform: str
    file: str
    """Empty if it is the one in the version folder."""
    inputs: tuple[StepTensor, ...]
    outputs: tuple[StepTensor, ...]
    parameters: tuple[tuple[str, object], ...] = ()


@cache
def _config_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))


def parse_message(text: str, message: Any, skip_unknown: bool = False) -> Any:
    """Fill `message` from protobuf text, or raise InvalidRequest with the line and the column."""
    try:
        return text_format.Parse(text, message, allow_unknown_field=skip_unknown)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise InvalidRequest(str(error)[:500]) from None


def parse(text: str) -> Any:
    return parse_message(text, _config_class()())


def platform_of(config: Any) -> str:
    return str(config.platform).strip().lower()


def step_of(config: Any, name: str) -> Step:
    """From a parsed config.pbtxt."""
    inputs, outputs = (
        tuple(StepTensor(tensor.name, tuple(tensor.shape)) for tensor in tensors)
        for tensors in (config.inputs, config.outputs)
    )
    parameters = []
    for parameter in config.parameters:
        if (choice := parameter.value.WhichOneof("choice")) is None:
            raise InvalidRequest(
                f"the parameter {parameter.key!r} has no value; "
                "give it a bool_param, int64_param, string_param or double_param"
            )
        parameters.append((parameter.key, getattr(parameter.value, choice)))
    return Step(name, config.platform, "", inputs, outputs, tuple(parameters))


def load_parameters(step: Step, version_folder: Path, asked: Mapping[str, str]) -> dict[str, object]:
    """The parameters of its load, among them `worker` and `model`. Those that were `asked` for win."""
    if platform_of(step) not in PLATFORMS:
        raise InvalidRequest(f"the platform {step.platform!r} is unknown; use one of {', '.join(PLATFORMS)}")
    worker, suffix = PLATFORMS[platform_of(step)]
    # Other model files describe their own tensors, and published configs get those wrong.
    from_tensors = _tensorflow_parameters(step) if worker == "tfzendnn" else {}
    parameters: dict[str, object] = {"worker": worker, **from_tensors, **dict(step.parameters), **asked}
    if "model" not in parameters:
        parameters["model"] = step.file or _model_file(version_folder, suffix)
    return parameters


def _model_file(version_folder: Path, suffix: str) -> str:
    """amdinfer 0.4 takes the first file that it meets, which only a folder of one makes certain."""
    files = [file.name for file in sorted(version_folder.glob("[!.]*")) if os.path.isfile(file)]
    usual, candidates = f"saved_model{suffix}", [name for name in files if name.lower().endswith(suffix)]
    # A worker also looks beside the config, and for the same name with another suffix.
    has_namesake = not candidates and any(name.startswith("saved_model.") for name in files)
    if not files or usual in files or has_namesake or os.path.isfile(version_folder.parent / usual):
        return usual
    candidates = candidates or files
    if len(candidates) > 1:
        raise InvalidRequest(
            f"any of {', '.join(candidates[:8])} in {version_folder} could be the model; "
            f"keep one, or name it saved_model{suffix}"
        )
    return candidates[0]


def _tensorflow_parameters(config: Step) -> dict[str, object]:
    if len(config.inputs) > 1 or len(config.outputs) > 1:
        raise InvalidRequest("a tensorflow_graphdef model takes one input and gives one output")
    parameters: dict[str, object] = {}
    for tensor in config.inputs:
        parameters["input_node"] = tensor.name
        if tensor.shape:
            parameters |= {"input_size": tensor.shape[0], "image_channels": tensor.shape[-1]}
    for tensor in config.outputs:
        parameters["output_node"] = tensor.name
        if tensor.shape:
            parameters["output_classes"] = tensor.shape[-1]
    return {key: value for key, value in parameters.items() if value != ""}
