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


class Catalogue:
    """What a server has loaded, and what it has failed to."""

    def __init__(self, client: Client) -> None:
        admin = Admin(client)
        self._client = client
        self.versions = admin.control.model_versions(admin.timeout)
        self._statuses = admin.control.statuses(admin.timeout)

    def failed(self) -> list[dict[str, str]]:
        return [
            {"name": name, "error": status["error"]}
            for name, status in sorted(self._statuses.items())
            if status["error"] and name not in self.versions
        ]

    def describe(self, model: str) -> dict[str, Any]:
        signature, status = signature_of(self._client, model), self._statuses.get(model, {})
        warnings = status.get("warnings", [])
        if status.get("error"):
            warnings = [*warnings, f"its last load failed, and changed nothing: {status['error']}"]
        return {
            "name": model,
            "ready": self._client.modelReady(model),
            "versions": self.versions.get(model, []),
            "chosen": status.get("chosen", False),
            "backend": signature.backend or signature.platform,
            "next": status.get("next") or None,
            "instances": signature.instances,
            "max_batch_size": signature.max_batch_size,
            "streaming": signature.streaming,
            "inputs": [tensor_json(tensor) for tensor in signature.inputs],
            "outputs": [tensor_json(tensor) for tensor in signature.outputs],
            "warnings": warnings,
        }


def describe(client: Client, model: str) -> dict[str, Any]:
    return Catalogue(client).describe(model)
