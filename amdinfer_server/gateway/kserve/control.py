"""Model control and Triton's shared memory, as far as a stranger may have them."""

from __future__ import annotations

import json
import secrets
import socket
from collections.abc import Mapping
from typing import Any

from amdinfer_server.gateway.kserve import faults
from amdinfer_server.gateway.kserve.faults import Fault, brief, malformed

_CODES = {"invalid": faults.INVALID, "not_found": faults.INTERNAL, "refused": faults.UNAVAILABLE}
_TRITONS_OWN_FILES = ("amdinfer-server-", "triton_python_backend_shm")


class Control:
    """Asks the supervisor."""

    def __init__(self, path: str) -> None:
        self._path = path

    def runs_worker(self, name: str) -> bool:
        return bool(self._ask("runs_worker", name=name))

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        return [row for row in self._ask("index") if not only_ready or row.get("state") == "READY"]

    def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        for key in parameters.keys() - {"config"}:
            raise malformed(
                f"a load cannot take {brief(key)}: its one parameter is 'config', and files are not "
                "uploaded; put them in the server's model repository"
            )
        if type(config := parameters.get("config", "")) is not str:
            raise malformed("the parameter 'config' must be a string that holds JSON")
        self._ask("load", name=name, config=config)

    def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        with_steps = parameters.get("unload_dependents", False)
        if type(with_steps) is not bool or parameters.keys() - {"unload_dependents"}:
            raise malformed("an unload's one parameter is 'unload_dependents', which is true or false")
        self._ask("unload", name=name, with_steps=with_steps)

    def _ask(self, operation: str, **arguments: Any) -> Any:
        request = {"operation": operation, "arguments": arguments, "ticket": secrets.token_hex(16)}
        try:
            while "pending" in (reply := self._exchange(json.dumps(request).encode())):
                pass
        except (OSError, ValueError):
            raise faults.not_serving() from None
        if error := reply.get("error"):
            raise Fault(_CODES.get(error["kind"], faults.INTERNAL), error["message"])
        return reply["result"]

    def _exchange(self, message: bytes) -> Any:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._path)
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as reply:
                return json.load(reply)


def check_repository_name(name: str) -> None:
    if name:
        raise Fault(faults.UNSUPPORTED, "'repository_name' specification is not supported")


def check_may_share(is_allowed: bool) -> None:
    if not is_allowed:
        raise malformed(
            "Triton's shared memory is for callers on the server's loopback; send the tensors in the request"
        )


def check_region(key: str, *numbers: Any) -> None:
    """A worker's pool holds pointers, so who can write to it can run code in the server."""
    if any(name in key for name in _TRITONS_OWN_FILES):
        raise malformed("that shared memory is the server's own; register a region that you have made")
    if not all(type(number) is int and 0 <= number < 1 << 46 for number in numbers):
        raise malformed("a region's offset, size and device are whole numbers of 0 or more")
