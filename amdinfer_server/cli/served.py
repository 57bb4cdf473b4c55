"""What the subcommands ask of a server about one model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from amdinfer_client import BadStatus, Client, ModelNotFoundError
from amdinfer_client._routing.reference import Reference
from amdinfer_client._routing.signature import Signature
from amdinfer_server.cli.output import tensor_json
from amdinfer_server.errors import NotFound, ServerError
from shm.tensors.spec import Tensor


def signature_of(client: Client, model: str, version: str = "") -> Signature:
    """If the model is not there, the error says why, or which ones are."""
    try:
        return client._router.signature(model, version, timeout=client._timeout)
    except ModelNotFoundError:
        if cause := client._control.load_error(model, client._timeout):
            raise ServerError(f"'{model}' is not loaded: {cause}") from None
        loaded = client.modelList()
        if model in loaded and version:
            raise NotFound(f"'{model}' has no version {version}") from None
        raise not_loaded(model, loaded) from None


def declared_signature(client: Client, model: str, version: str = "") -> Signature:
    """Our workers' configs call every input optional, so this asks the worker which ones really are."""
    signature = signature_of(client, model, version)
    if not signature.ours:
        return signature
    declared = Reference(client._protocol, signature, client._timeout).packer.contract.inputs
    optional = {tensor.name for tensor in declared if tensor.optional}
    inputs = (Tensor(t.name, t.dtype, t.shape, optional=t.name in optional) for t in signature.inputs)
    return replace(signature, inputs=tuple(inputs))


def not_loaded(model: str, loaded: list[str]) -> NotFound:
    return NotFound(
        f"'{model}' is not loaded; the server has {', '.join(sorted(loaded)) or 'no models'}. "
        "`amdinfer load` loads one from its repository"
    )


def describe(client: Client, model: str) -> dict[str, Any]:
    signature, ready = signature_of(client, model), client.modelReady(model)
    if ready:
        try:
            signature = declared_signature(client, model)
        except BadStatus:  # Its worker has died, or is too busy to answer.
            ready = False
    return {
        "name": model,
        "ready": ready,
        "backend": signature.backend or signature.platform,
        "instances": signature.instances,
        "max_batch_size": signature.max_batch_size,
        "streaming": signature.streaming,
        "inputs": [tensor_json(tensor) for tensor in signature.inputs],
        "outputs": [tensor_json(tensor) for tensor in signature.outputs],
    }
