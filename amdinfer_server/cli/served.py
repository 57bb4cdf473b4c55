"""What the subcommands ask of a server about one model."""

from __future__ import annotations

from typing import Any

from amdinfer_client import Client, ModelNotFoundError
from amdinfer_client.admin import Admin, Signature
from amdinfer_server.cli.output import tensor_json
from amdinfer_server.errors import NotFound, ServerError


def signature_of(client: Client, model: str, version: str = "") -> Signature:
    """If the model is not there, the error says why, or which ones are."""
    admin = Admin(client)
    try:
        return admin.signature(model, version)
    except ModelNotFoundError:
        if cause := admin.control.load_error(model, admin.timeout):
            raise ServerError(f"'{model}' is not loaded: {cause}") from None
        loaded = client.modelList()
        if model in loaded and version:
            raise NotFound(f"'{model}' has no version {version}") from None
        raise not_loaded(model, loaded) from None


def not_loaded(model: str, loaded: list[str]) -> NotFound:
    return NotFound(
        f"'{model}' is not loaded; the server has {', '.join(sorted(loaded)) or 'no models'}. "
        "`amdinfer load` loads one from its repository"
    )


def describe(client: Client, model: str) -> dict[str, Any]:
    signature = signature_of(client, model)
    return {
        "name": model,
        "ready": client.modelReady(model),
        "backend": signature.backend or signature.platform,
        "instances": signature.instances,
        "max_batch_size": signature.max_batch_size,
        "streaming": signature.streaming,
        "inputs": [tensor_json(tensor) for tensor in signature.inputs],
        "outputs": [tensor_json(tensor) for tensor in signature.outputs],
    }
