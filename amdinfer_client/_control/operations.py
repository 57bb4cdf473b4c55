"""Loads, unloads and questions about the server, which its supervisor answers through a hidden model."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._control.server import server_at
from amdinfer_client._control.tickets import ask
from amdinfer_client._limits import Deadline
from amdinfer_client._protocols import wording
from amdinfer_client._protocols.base import Call, Parameters, Protocol

HIDDEN_PREFIX = "_amdinfer_"
CONTROL_MODEL = HIDDEN_PREFIX + "control"
_NO_SUPERVISOR = "this Triton has no amdinfer supervisor"
_NAME_IN_0_1 = "amdinfer"
LOCK_HEADER = "amdinfer-secret"
_COMEBACK_SECONDS = 30
_LIST_RETRIES = 4
_FILE_PARAMETERS = {"model", "labels"}

Send = Callable[[bytes, float | None], bytes]


class Absence(NamedTuple):
    coming: bool
    """The model is loading or being restarted, or the server is on its way down."""
    cause: str | None
    """Why it failed to load, or was given up."""


def endpoint_apart(model: str, version: str) -> str:
    """Where a version runs that was loaded beside the usual one, if not under the model's own name."""
    return f"{model}_{version}"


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
        self,
        model: str,
        parameters: Parameters | None = None,
        timeout: float | None = None,
        version: str = "",
        switch: bool = False,
    ) -> str:
        """Return the endpoint, once it is ready. `version` runs beside the others, or replaces them."""
        if switch and not version:
            raise errors.InvalidArgumentError("a switch needs a version: a number, 'latest' or 'default'")
        wish = {"version": str(version), "switch": bool(switch)} if version else {}
        endpoint = self._load("model_load", model, parameters or {}, deadline := Deadline(timeout), **wish)
        # Only a supervisor with a local folder can overrule the config.
        if version and not switch and not self._protocol.model_ready(endpoint, str(version), deadline.left()):
            raise errors.ModelNotFoundError(f"'{endpoint}' is loaded, but it has no version {version}")
        return endpoint

    def model_unload(self, name: str, timeout: float | None = None, version: str = "") -> None:
        """Take one instance away, or one of several versions. An unknown name or version is no error."""
        deadline = Deadline(timeout)
        if send := self._supervisor(deadline):
            ask(send, "unload", {"name": name} | ({"version": str(version)} if version else {}), deadline)
            return
        if version:
            versions = self.model_versions(deadline.left()).get(name, [])
            if version not in versions:
                return
            if len(versions) > 1:
                raise errors.RequestRejectedError(
                    f"{_NO_SUPERVISOR}, so it cannot unload one version of several; edit the version_policy"
                )
        self._protocol.unload_model(name, deadline.left())

    def model_list(self, timeout: float | None = None) -> list[str]:
        return list(self.model_versions(timeout))

    def model_versions(self, timeout: float | None = None) -> dict[str, list[str]]:
        """The versions that each endpoint serves, in rising order."""
        deadline = Deadline(timeout)

        def listed() -> dict[str, list[str]]:
            loaded = self._protocol.loaded_versions(deadline.left())
            return {name: versions for name, versions in loaded.items() if not name.startswith(HIDDEN_PREFIX)}

        for _ in range(_LIST_RETRIES):
            # Triton fails the whole call when a model goes while it gathers them.
            with contextlib.suppress(errors.RequestRejectedError):
                return listed()
        return listed()

    def model_ready(self, model: str, version: str, timeout: float | None = None) -> bool:
        deadline = Deadline(timeout)
        return self._protocol.model_ready(model, version, deadline.left()) or bool(
            version and self._protocol.model_ready(endpoint_apart(model, version), version, deadline.left())
        )

    def statuses(self, timeout: float | None = None) -> dict[str, dict[str, Any]]:
        """By name, any of `error`, `warnings`, `chosen` and `next`. It includes what failed to load."""
        try:
            return dict(self._question("statuses", timeout) or {})
        except errors.RequestRejectedError:  # A supervisor of 0.1.0.
            return {}

    def has_supervisor(self, timeout: float | None = None) -> bool:
        return self._supervisor(Deadline(timeout)) is not None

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
        return self._absence_in_plain_triton(name, deadline).cause

    def absence(self, name: str, timeout: float | None = None, version: str = "") -> Absence:
        """For a caller who did not find a model. It answers at once, or raises ConnectionError."""
        deadline = Deadline(timeout)
        if (send := self._supervisor(deadline, is_patient=False)) is None:
            return self._absence_in_plain_triton(name, deadline)
        try:
            return Absence(**ask(send, "absence", {"name": name, "version": version}, deadline))
        except errors.ModelNotFoundError:  # The control model itself is on its way.
            return Absence(True, None)
        except errors.RequestRejectedError:  # A supervisor of 0.1.0.
            return Absence(False, ask(send, "load_error", {"name": name}, deadline))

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

    def _load(
        self, operation: str, name: str, parameters: Parameters, deadline: Deadline, **wish: Any
    ) -> str:
        send = self._supervisor(deadline)
        if send is None:
            return self._load_in_plain_triton(name, parameters, deadline, wish.get("switch", False))
        parameters = dict(parameters)
        if server := server_at(self._protocol.address):
            for key in parameters.keys() & _FILE_PARAMETERS:
                if files := _files_meant(str(parameters[key])):
                    # The folder too, since a model may keep its weights beside it.
                    for path in {os.path.dirname(files[0]), *filter(os.path.islink, files)}:
                        server.grant(path)
                    if operation == "worker_load":  # This script may have changed its directory.
                        parameters[key] = os.path.abspath(os.path.expandvars(str(parameters[key])))
        return str(ask(send, operation, {"name": name, "parameters": parameters, **wish}, deadline))

    def _load_in_plain_triton(
        self, name: str, parameters: Mapping[str, Any], deadline: Deadline, switch: bool
    ) -> str:
        if switch:
            raise errors.RequestRejectedError(f"{_NO_SUPERVISOR}, so only a version_policy chooses a version")
        if dict(parameters) not in ({}, {"share": True}):
            raise errors.RequestRejectedError(
                f"{_NO_SUPERVISOR}, so a load takes no parameters; put them in the "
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

    def _absence_in_plain_triton(self, name: str, deadline: Deadline) -> Absence:
        try:
            index = self._protocol.repository_index(deadline.left())
        except (errors.ConnectionError, errors.TimeoutError):
            raise
        except errors.BadStatus:  # The index may be locked.
            return Absence(False, None)
        rows = [row for row in index if row["name"] == name]
        if any(row.get("state") != wording.UNAVAILABLE for row in rows):
            return Absence(any(row.get("state") == wording.LOADING for row in rows), None)
        reasons = (row["reason"] for row in rows if row.get("reason") not in (None, wording.UNLOADED))
        return Absence(False, next(reasons, None))

    def _supervisor(self, deadline: Deadline, is_patient: bool = True) -> Send | None:
        """How to reach the supervisor, if there is one."""
        name = self._protocol.server_metadata(deadline.left()).get("name")
        if server := server_at(self._protocol.address):
            return server.send
        is_there = name == _NAME_IN_0_1 or self._protocol.model_ready(CONTROL_MODEL, "", deadline.left())
        if is_there or self._has_our_lock(deadline):
            return partial(self._relay, _COMEBACK_SECONDS if is_patient else 0)
        return None

    def _has_our_lock(self, deadline: Deadline) -> bool:
        """It tells a supervisor whose control model is being loaded from none at all."""
        try:
            self._protocol.log_settings(deadline.left())
        except (errors.ConnectionError, errors.TimeoutError):
            raise
        except errors.BadStatus as error:
            return LOCK_HEADER in str(error)
        return False

    def _relay(self, patience: float, message: bytes, timeout: float | None) -> bytes:
        """A message carries a ticket, so it is safe to resend while the control model or Triton restarts."""
        call = Call(CONTROL_MODEL, {"request_text": np.frombuffer(message, np.uint8)})
        deadline, give_up = Deadline(timeout), time.monotonic() + patience
        while True:
            try:
                return np.asarray(self._protocol.infer(call, deadline.left())["reply_text"]).tobytes()
            except (errors.ModelNotFoundError, errors.ConnectionError):
                if time.monotonic() >= give_up:
                    raise
                time.sleep(0.05)


def _files_meant(name: str) -> list[str]:
    """A worker may add a suffix to the name, or replace the one that it has."""
    if not name or "\0" in name:
        return []
    path = os.path.abspath(os.path.expandvars(name))
    return list(filter(os.path.isfile, [path, *glob.glob(glob.escape(os.path.splitext(path)[0]) + ".*")]))
