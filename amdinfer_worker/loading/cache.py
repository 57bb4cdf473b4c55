"""Where downloads are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("AMDINFER_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "amdinfer-triton").absolute()


def resnet50_file() -> Path:
    """`amdinfer demo` writes it, and the resnet50 workers read it."""
    return cache_folder() / "models" / "resnet50" / "model.onnx"
