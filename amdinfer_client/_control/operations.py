"""Loads, unloads and questions about the server, which its supervisor answers through a hidden model."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._control.server import server_at
from amdinfer_client._control.tickets import Deadline, ask
from amdinfer_client._protocols import wording
from amdinfer_client._protocols.base import Call, Parameters, Protocol

CONTROL_MODEL = "_amdinfer_control"
_SERVER_NAME = "amdinfer"
_COMEBACK_SECONDS = 30
_LIST_RETRIES = 4
_FILE_PARAMETERS = {"model", "labels"}

Send = Callable[[bytes, float | None], bytes]


class Control:
    """On a Triton with no supervisor, it makes do with Triton's own load, unload and index."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol

    def worker_load(
        self, worker: str, parameters: Parameters | None = None, timeout: float | None = None
    ) -> str:
        """Return the endpoint, once it is ready."""
        return self._load("worker_load", worker, parameters or {}, Deadline(timeout))

    def model_load(
        self, model: str, parameters: Parameters | None = None, timeout: float | None = None
    ) -> str:
        """Return the endpoint, once it is ready."""
        return self._load("model_load", model, parameters or {}, Deadline(timeout))

    def model_unload(self, name: str, timeout: float | None = None) -> None:
        """Take one instance away. An unknown name is no error."""
        deadline = Deadline(timeout)
        if send := self._supervisor(deadline):
            ask(send, "unload", {"name": name}, deadline)
        else:
            self._protocol.unload_model(name, deadline.left())

    def model_list(self, timeout: float | None = None) -> list[str]:
        deadline = Deadline(timeout)

        def listed() -> list[str]:
            return [name for name in self._protocol.loaded_models(deadline.left()) if name != CONTROL_MODEL]

        for _ in range(_LIST_RETRIES):
            # Triton fails the whole call when a model goes while it gathers them.
            with contextlib.suppress(errors.RequestRejectedError):
                return listed()
        return listed()

    def has_hardware(self, name: str, count: int, timeout: float | None = None) -> bool:
        return bool(self._question("has_hardware", timeout, name=name, count=int(count)))

    def extensions(self, timeout: float | None = None) -> set[str]:
        """amdinfer's names for the model workers that the server can run."""
        return set(self._question("extensions", timeout) or ())

    def load_error(self, name: str, timeout: float | None = None) -> str | None:
        """Why `name` failed to load or was given up. None if it is loaded, loading or unheard of."""
        deadline = Deadline(timeout)
        if send := self._supervisor(deadline):
            return ask(send, "load_error", {"name": name}, deadline)
        try:
            index = self._protocol.repository_index(deadline.left())
        except (errors.ConnectionError, errors.TimeoutError):
            raise
        except errors.BadStatus:  # The index may be locked.
            return None
        rows = [row for row in index if row["name"] == name]
        if any(row.get("state") != wording.UNAVAILABLE for row in rows):
            return None
        return next(
            (row["reason"] for row in rows if row.get("reason") not in (None, wording.UNLOADED)), None
        )

    def runs_worker(self, name: str, timeout: float | None = None) -> bool | None:
        """Whether the model is run by one of our workers. None if there is no supervisor to say."""
        try:
            return self._question("runs_worker", timeout, name=name)
        except errors.RequestRejectedError:  # A supervisor of 0.1.0.
            return None

    def allow_file(self, path: str | os.PathLike[str]) -> None:
        """If this process owns the server and `path` is a file, let requests name it."""
        if os.path.isfile(path) and (server := server_at(self._protocol.address)):
            server.grant(path)

    def _question(self, operation: str, timeout: float | None, **arguments: Any) -> Any:
        """None if there is no supervisor."""
        deadline = Deadline(timeout)
        send = self._supervisor(deadline)
        return ask(send, operation, arguments, deadline) if send else None

    def _load(self, operation: str, name: str, parameters: Parameters, deadline: Deadline) -> str:
        send = self._supervisor(deadline)
        if send is None:
            return self._load_in_plain_triton(name, parameters, deadline)
        parameters = dict(parameters)
        if server := server_at(self._protocol.address):
            for key in parameters.keys() & _FILE_PARAMETERS:
                if files := _files_meant(str(parameters[key])):
                    # The folder too, since a model may keep its weights beside it.
                    for path in {os.path.dirname(files[0]), *filter(os.path.islink, files)}:
                        server.grant(path)
                    if operation == "worker_load":  # This script may have changed its directory.
                        parameters[key] = os.path.abspath(os.path.expandvars(str(parameters[key])))
        return str(ask(send, operation, {"name": name, "parameters": parameters}, deadline))

    def _load_in_plain_triton(self, name: str, parameters: Mapping[str, Any], deadline: Deadline) -> str:
        if dict(parameters) not in ({}, {"share": True}):
            raise errors.RequestRejectedError(
                "this Triton has no amdinfer supervisor, so a load takes no parameters; put them in the "
                "model's config, or start the server with amdinfer-triton's tritonserver command"
            )
        try:
            self._protocol.load_model(name, deadline.left())
        except errors.BadStatus as error:
            if wording.says(error, wording.NOT_IN_REPOSITORY):
                raise errors.ModelNotFoundError(
                    f"'{name}' is not in Triton's repository, or its config is bad (see Triton's log)"
                ) from error
            if wording.says(error, wording.LOADS_REFUSED):
                raise errors.RequestRejectedError(
                    "this Triton takes no loads; start it with --model-control-mode=explicit"
                ) from error
            raise
        return name

    def _supervisor(self, deadline: Deadline) -> Send | None:
        """How to reach the supervisor, if there is one."""
        name = self._protocol.server_metadata(deadline.left()).get("name")
        if name == _SERVER_NAME and (server := server_at(self._protocol.address)):
            return server.send
        if name == _SERVER_NAME or self._protocol.model_ready(CONTROL_MODEL, "", deadline.left()):
            return self._relay
        return None

    def _relay(self, message: bytes, timeout: float | None) -> bytes:
        """A message carries a ticket, so it is safe to resend while the control model or Triton restarts."""
        call = Call(CONTROL_MODEL, {"request_text": np.frombuffer(message, np.uint8)})
        deadline, give_up = Deadline(timeout), time.monotonic() + _COMEBACK_SECONDS
        while True:
            try:
                return np.asarray(self._protocol.infer(call, deadline.left())["reply_text"]).tobytes()
            except (errors.ModelNotFoundError, errors.ConnectionError):
                if time.monotonic() > give_up:
                    raise
                time.sleep(0.05)


def _files_meant(name: str) -> list[str]:
    """A worker may add a suffix to the name, or replace the one that it has."""
    if not name or "\0" in name:
        return []
    path = os.path.abspath(os.path.expandvars(name))
    return list(filter(os.path.isfile, [path, *glob.glob(glob.escape(os.path.splitext(path)[0]) + ".*")]))
