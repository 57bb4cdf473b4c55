"""Imports of optional packages, with an error that says what to install."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from amdinfer_worker import WorkerError

_EXTRAS = {
    "cupy": "cuda",
    "cv2": "image",
    "PIL": "image",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "tokenizers": "text",
}


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(module: str) -> Any:
    """Import a module that one of our extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = _EXTRAS[module.partition(".")[0]]
        raise WorkerError(
            f"this worker needs {module} ({error}); on the server: pip install 'amdinfer-triton[{extra}]'"
        ) from error
