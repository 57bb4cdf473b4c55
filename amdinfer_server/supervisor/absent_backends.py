"""Finds the models whose backend is not here, before Triton fails each with a list of the paths it tried."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.repository.configs import parse_triton
from amdinfer_server.repository.folders import CONFIG
from amdinfer_server.triton.backends import is_ours

# How Triton tells the backend of a config that names none: by its platform, or else by its model file.
_SIGNS = {
    "tensorflow": ("tensorflow_savedmodel", "tensorflow_graphdef", "model.savedmodel", "model.graphdef"),
    "tensorrt": ("tensorrt_plan", "model.plan"),
    "onnxruntime": ("onnxruntime_onnx", "model.onnx"),
    "openvino": ("model.xml",),
    "pytorch": ("pytorch_libtorch", "model.pt"),
}
_EXTRAS = {"pytorch": "torch", "tensorflow": "tensorflow"}
_ANY_BACKEND = "convert it to ONNX, or use a Triton that has that backend (--triton)"


def absent_backends(folders: Iterable[Path], backends: Path) -> str | None:
    """One line for each such model, with what to do."""
    lines = (
        f"'{folder.name}' needs the backend '{backend}', which is not installed: {remedy}"
        for folder in folders
        if (backend := _backend_of(folder)) and (remedy := _remedy(backend, backends))
    )
    return "\n".join(lines) or None


def _backend_of(folder: Path) -> str | None:
    """None also if it brings its own library or environment, or if Triton must judge it."""
    try:
        config = parse_triton((folder / CONFIG).read_text("utf-8") if (folder / CONFIG).exists() else "")
    except (ServerError, OSError, ValueError):
        return None
    files = {file.name for pattern in ("*.so", "[0-9]*/*") for file in folder.glob(pattern)}
    named = {config.platform or config.default_model_filename} - {""} or files
    backend = config.backend or next((name for name, signs in _SIGNS.items() if named & {*signs}), None)
    is_its_own = {config.runtime, f"libtriton_{backend}.so"} & files - {"model.py"}
    return None if is_its_own or "EXECUTION_ENV_PATH" in config.parameters else backend


def _remedy(backend: str, backends: Path) -> str | None:
    if not (backends / backend).is_dir():
        return _ANY_BACKEND
    if (
        (extra := _EXTRAS.get(backend))
        and is_ours(backends / backend)
        and not importlib.util.find_spec(extra)
    ):
        return f"pip install 'amdinfer-triton[{extra}]', or convert it to ONNX"
    return None
