"""Errors whose text is written for the operator or the caller, and is shown without a traceback."""

import importlib.util

_PACKAGES = {
    "PIL": "pillow",
    "skimage": "scikit-image",
    "huggingface_hub": "huggingface-hub",
    "sentence_transformers": "sentence-transformers",
}


class ServerError(Exception):
    """The server cannot do what it was asked, for a reason that the message explains."""

    kind = "failed"
    """How the error is named on the way to a client, which raises its own class for it."""


class InvalidRequest(ServerError):
    """A flag, name, parameter or config cannot be used."""

    kind = "invalid"


class NotFound(InvalidRequest):
    """There is no such worker, model or model file."""

    kind = "not_found"


class NoSuchModel(NotFound):
    """No repository has a folder of that name."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Say how to install `extra` if one of its `modules` is absent. Nothing is imported."""
    if missing := [_PACKAGES.get(name, name) for name in modules if importlib.util.find_spec(name) is None]:
        command = f"pip install 'amdinfer-triton[{extra}]'"
        raise ServerError(f"{purpose} needs {', '.join(missing)}; run: {command}")
