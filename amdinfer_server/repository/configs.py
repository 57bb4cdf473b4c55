"""Reads a model folder's config.pbtxt, tells its dialect, and checks it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import webencodings
from tritonclient.grpc import model_config_pb2

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository import dialect
from amdinfer_server.repository.folders import CONFIG, versions
from amdinfer_server.repository.names import check_name
from amdinfer_server.triton.backends import PREFIX

MAX_CONFIG_BYTES = 1 << 20


def read_config(file: Path) -> tuple[str, bool]:
    """Its text, and whether Triton can read the file as it is saved."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read it: {error.strerror}") from error
    if len(content) > MAX_CONFIG_BYTES:
        raise InvalidRequest(f"a config may hold at most {MAX_CONFIG_BYTES} bytes")
    # A comment would otherwise run on past a lone carriage return and swallow the lines after it.
    text = webencodings.decode(content, "utf-8")[0].replace("\r\n", "\n").replace("\r", "\n")
    return text, file.name == CONFIG and text.encode() == content.replace(b"\r\n", b"\n")


def parse_triton(text: str) -> Any:
    # The Triton in use may be newer than this schema, so it is left to judge unknown fields.
    return dialect.parse_message(text, model_config_pb2.ModelConfig(), skip_unknown=True)


def amdinfer_config(text: str, folder: Path) -> Any | None:
    """The parsed config if it is in amdinfer's dialect, and None if it is in Triton's."""
    # Both dialects know tensorflow_graphdef, but give its file different names.
    if any((version / "model.graphdef").exists() for version in versions(folder)):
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
    if not versions(folder):
        raise NotFound(f"the model has no version folder; make {folder / '1'}")
    if config.name not in ("", folder.name):
        raise InvalidRequest(
            f"its name is {config.name!r} and its folder's is '{folder.name}'; make them agree"
        )
    runs_on_python = config.backend in ("", "python", "onnxruntime") or config.backend.startswith(PREFIX)
    if parameters and not runs_on_python:
        raise InvalidRequest(
            f"a load cannot set the parameters of a '{config.backend}' model; edit its config"
        )
    if runs_on_python:
        # These reach the shell line that starts the model's process.
        words = [*config.default_model_filename.split("/"), *(group.name for group in config.instance_group)]
        for word in filter(None, words):
            check_name(word, "a model file or an instance group")
