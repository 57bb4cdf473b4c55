"""Which transports work from this process to a server's models. Each is really opened, and no model runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from amdinfer_client import BadStatus, Client, ConnectionError, TimeoutError, TransportError
from amdinfer_client.admin import LANE, REFERENCE, TRITON_SHM, WIRE, Admin, Signature
from amdinfer_server.cli.doctor import FAIL, NO, NOTE, OK, Finding
from amdinfer_server.cli.served import signature_of
from amdinfer_server.errors import ServerError
from shm.memory.named import NamedRegion
from shm.protocol.handshake import DIRECTORY_VARIABLE, UIDS_VARIABLE

_NETWORK_SAFE = (2, 70)
_OUR_BACKEND = {
    "onnxruntime": "amdinfer_onnxruntime",
    "pytorch": "amdinfer_ptzendnn",
    "tensorflow": "amdinfer_tfzendnn",
}


@dataclass(frozen=True)
class ModelReport:
    zero_copy: bool
    transports: list[Finding]


def examine(client: Client, names: Sequence[str]) -> tuple[list[Finding], dict[str, ModelReport]]:
    findings, reports = [], {}
    try:
        findings.append(_identity(client))
        models = list(names) or sorted(client.modelList())
        if not models:
            findings.append(Finding("models", NOTE, "none is loaded", "load one with `amdinfer load`"))
        triton_shm = _triton_shm(Admin(client))
        for name in models:
            try:
                signature = signature_of(client, name)
            except ServerError as error:
                findings.append(Finding("model", FAIL, str(error)))
                continue
            if client.modelReady(name):
                reports[name] = _model(client, signature, triton_shm)
            else:
                findings.append(Finding("model", FAIL, f"'{name}' is not ready", "see the server's log"))
    except (ConnectionError, TimeoutError):
        raise
    except BadStatus as error:
        findings.append(Finding("server", FAIL, str(error)))
    return findings, reports


def _identity(client: Client) -> Finding:
    admin = Admin(client)
    about = admin.protocol.server_metadata(admin.timeout)
    version = str(about.get("version", ""))
    is_supervised = admin.control.has_supervisor(admin.timeout)
    kind = "with amdinfer's supervisor" if is_supervised else "with no amdinfer supervisor"
    detail = f"Triton {version} at {admin.protocol.address}, {kind}"
    if not client.serverReady():
        return Finding("server", FAIL, f"{detail}, is not ready", "wait for it to start, or see its log")
    if is_supervised and _has_gateway(admin):
        return Finding("server", OK, f"{detail}, behind the gateway")
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    if len(numbers) == 2 and numbers < _NETWORK_SAFE:
        detail += ". Keep it on loopback: serving a network needs --gateway=true, or Triton 2.70 or later"
    return Finding("server", OK, detail)


def _has_gateway(admin: Admin) -> bool:
    """Without it, a supervisor keeps Triton's index locked."""
    try:
        admin.protocol.repository_index(admin.timeout)
    except (ConnectionError, TimeoutError):
        raise
    except BadStatus:
        return False
    return True


def _triton_shm(admin: Admin) -> Finding:
    try:
        region = NamedRegion(4096)
    except (OSError, MemoryError) as error:
        return Finding(TRITON_SHM, NO, str(error), "give this process a writable /dev/shm with room in it")
    try:
        admin.protocol.register_host_region(region.name, region.key, region.nbytes, admin.timeout)
        admin.protocol.unregister_region(region.name, False, admin.timeout)
    except (ConnectionError, TimeoutError):
        raise
    except BadStatus as error:
        return Finding(
            TRITON_SHM,
            NO,
            f"Triton cannot open a file in this process's /dev/shm: {error}",
            "run it on this host, as this user or root, with the same /dev/shm; "
            "from 2.68 it also needs --allow-client-shm=true",
        )
    finally:
        region.close()
    return Finding(TRITON_SHM, OK, "works; tensors are copied into a region that Triton maps")


def _model(client: Client, signature: Signature, triton_shm: Finding) -> ModelReport:
    wire = Finding(WIRE, OK, "works; tensors are copied into each message")
    if signature.streaming:
        refused = [
            Finding(name, NO, "a stream always takes the wire") for name in (TRITON_SHM, REFERENCE, LANE)
        ]
        return ModelReport(False, [wire, *refused])
    why, fix = _try_attaching(client, signature) if signature.ours else _why_no_descriptors(signature)
    if why:
        sharing = [Finding(REFERENCE, NO, why, fix), Finding(LANE, NO, "for the same reason")]
    else:
        sharing = [
            Finding(REFERENCE, OK, "works; no copy for an array from shm.empty, and one for any other"),
            Finding(LANE, OK, "works; as by reference, without a Triton request for each call"),
        ]
    return ModelReport(not why, [wire, triton_shm, *sharing])


def _try_attaching(client: Client, signature: Signature) -> tuple[str, str]:
    try:
        Admin(client).open_lane(signature.name)
    except TransportError as error:
        why = str(error).removeprefix(f"model '{signature.name}': ")
        if UIDS_VARIABLE in why:
            return why, f"run both as one user, or list the other's id in {UIDS_VARIABLE}"
        if "limit" in why:
            return why, "close idle clients, or add an instance with `amdinfer load MODEL -p share=false`"
        return why, (
            f"run on the server's host; set {DIRECTORY_VARIABLE} to one shared folder on both sides, "
            "or on neither if they share a network namespace"
        )
    return "", ""


def _why_no_descriptors(signature: Signature) -> tuple[str, str]:
    backend = signature.backend or signature.platform
    if "sequence_batching" in signature.config:
        return "a model with sequence_batching takes no descriptors", ""
    if any(tensor.dtype.hasobject for tensor in (*signature.inputs, *signature.outputs)):
        return "a BYTES tensor cannot be shared", "make it a uint8 tensor named *_text, in an amdinfer worker"
    if backend == "ensemble":
        return "Triton runs an ensemble itself", "call its steps one by one, passing each result to the next"
    why = f"the model runs on Triton's '{backend}' backend, not in an amdinfer worker"
    if ours := _OUR_BACKEND.get(backend):
        return why, f'set backend: "{ours}" in its config.pbtxt, or add its file with `amdinfer add`'
    if backend == "python":
        return why, "make its model.py an amdinfer_worker.Worker, as docs/workers.md shows"
    return why, "export it to ONNX or TorchScript, and add that with `amdinfer add`"
