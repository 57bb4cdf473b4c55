"""Reads a model folder's config, tells its dialect, and checks it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import webencodings
from tritonclient.grpc import model_config_pb2

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository import dialect
from amdinfer_server.repository.folders import MAX_CONFIG_BYTES
from amdinfer_server.repository.names import check_name
from amdinfer_server.repository.toml_config import parse_steps
from amdinfer_server.repository.versions import versions_in
from amdinfer_server.triton.backends import PREFIX

_MAY_BE_PYTHON = ("", "python", "onnxruntime", "pytorch", "tensorflow")
"""Our workers stand in for the last three where NVIDIA's backends are absent."""


def read_config(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read it: {error.strerror}") from error
    if len(content) > MAX_CONFIG_BYTES:
        raise InvalidRequest(f"a config may hold at most {MAX_CONFIG_BYTES} bytes")
    # A comment would otherwise run on past a lone carriage return and swallow the lines after it.
    return str(webencodings.decode(content, "utf-8")[0]).replace("\r\n", "\n").replace("\r", "\n")


def parse_triton(text: str) -> Any:
    # The Triton in use may be newer than this schema, so it is left to judge unknown fields.
    return dialect.parse_message(text, model_config_pb2.ModelConfig(), skip_unknown=True)


def amdinfer_steps(text: str, file: Path) -> tuple[list[dialect.Step], list[str]] | None:
    """The models and the warnings of a config in one of amdinfer's dialects. None if it is in Triton's."""
    if file.suffix.lower() == ".toml":
        return parse_steps(text)
    config = _amdinfer_pbtxt(text, file.parent)
    return None if config is None else ([dialect.step_of(config, file.parent.name.lower())], [])


def _amdinfer_pbtxt(text: str, folder: Path) -> Any | None:
    # Both dialects know tensorflow_graphdef, but give its file different names.
    if any(folder.glob("[0-9]*/model.graphdef")):
        return None
    try:
        config = dialect.parse(text)
    except InvalidRequest as fault:
        try:
            triton = parse_triton(text)
        except InvalidRequest:
            if any(platform in text.lower() for platform in dialect.PLATFORMS):
                raise fault from None
            raise
        if dialect.platform_of(triton) in dialect.PLATFORMS and not (triton.backend or triton.input):
            raise
        return None
    is_theirs = config.inputs or config.outputs or dialect.platform_of(config) in dialect.PLATFORMS
    return config if is_theirs else None


def check_triton_config(config: Any, folder: Path, parameters: Mapping[str, str]) -> None:
    if not versions_in(folder):
        raise NotFound(f"the model has no version folder; make {folder / '1'}")
    if config.name not in ("", folder.name):
        raise InvalidRequest(
            f"its name is {config.name!r} and its folder's is '{folder.name}'; make them agree"
        )
    runs_on_python = config.backend in _MAY_BE_PYTHON or config.backend.startswith(PREFIX)
    if parameters and not runs_on_python:
        raise InvalidRequest(
            f"a load cannot set the parameters of a '{config.backend}' model; edit its config"
        )
    if runs_on_python:
        # These reach the shell line that starts the model's process.
        words = [*config.default_model_filename.split("/"), *(group.name for group in config.instance_group)]
        for word in filter(None, words):
            check_name(word, "a model file or an instance group")
