"""The child process behind a `Server`: starting it, calling it and stopping it."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._control.tickets import ask
from amdinfer_client._limits import Deadline
from shm import forks

# `-m` would put the script's folder on the path, where a file such as grpc.py would hide a library.
_BOOT = (
    "import sys; root = sys.argv.pop(1); sys.path[:1] = [] if root in sys.path[1:] else [root]; "
    "from amdinfer_server.cli.owned import main; sys.exit(main())"
)
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "0.0.0.0")
_STOP_SECONDS = 40


class Supervisor:
    """Our end of the child process. It starts with the first call, and may be shared between threads."""

    def __init__(self, flags: list[str]) -> None:
        self.ports = {"http": 0, "grpc": 0}
        self.is_closed = False
        self._flags = flags
        self._owner = os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket = ""
        self._grpc_address = ""
        self._lock = threading.RLock()
        forks.watch(self)

    def call(self, operation: str, **arguments: Any) -> Any:
        return ask(self.send, operation, arguments, Deadline(None))

    def send(self, message: bytes, timeout: float | None) -> bytes:
        path = self._socket or self._start()
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(path)
                connection.settimeout(timeout)
                connection.sendall(message)
                connection.shutdown(socket.SHUT_WR)
                with connection.makefile("rb") as stream:
                    reply = stream.read()
        except TimeoutError:
            return b'{"pending": true}'
        except OSError as error:
            raise errors.ConnectionError(f"this Server has stopped ({error}); make a new one") from error
        if not reply:
            raise errors.ConnectionError("this Server stopped during the call; make a new one")
        return reply

    def grant(self, path: str | os.PathLike[str]) -> None:
        self.call("grant", path=os.path.abspath(path))

    def listen(self, protocol: str, port: int) -> None:
        """0 closes the port. As in amdinfer, opening a second one for a protocol is ignored."""
        with self._lock:
            if bool(port) != bool(self.ports[protocol]):
                self._grpc_address = ""
                self.call("listen", **self.ports | {protocol: port})
                self.ports[protocol] = port

    def grpc_address(self) -> str:
        if address := self._grpc_address:
            return address
        with self._lock:
            self._grpc_address = self.call("grpc_address")
            return self._grpc_address

    def is_at(self, address: str) -> bool:
        host, _, port = address.strip().rpartition("://")[2].rstrip("/").rpartition(":")
        is_our_port = (
            host.lower() in _LOOPBACK_NAMES and port != "0" and port in map(str, self.ports.values())
        )
        return is_our_port or address == self._grpc_address

    def close(self) -> None:
        self.is_closed = True
        self._socket = self._grpc_address = ""
        if self._process and os.getpid() == self._owner:  # A forked child leaves its parent's server alone.
            self._process.terminate()
            try:
                self._process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def reset_in_child(self) -> None:
        self._lock = threading.RLock()
        if self._process is None:
            self._owner = os.getpid()

    def _start(self) -> str:
        with self._lock:
            if self.is_closed:
                raise errors.ConnectionError("this Server is closed; make a new one")
            if self._socket:
                return self._socket
            root = str(Path(__file__).resolve().parents[2])
            command = [sys.executable, "-c", _BOOT, root, f"--owner={os.getpid()}", *self._flags]
            # In its own session, so that Ctrl-C reaches the script alone and the script decides.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
            )
            assert self._process.stdout
            with self._process.stdout as output:
                news = json.loads(output.readline() or "{}")
            if "socket" not in news:
                status = self._process.wait()
                cause = news.get("error", f"it exited with status {status}; see its output above")
                raise errors.ExternalError(f"the server could not start: {cause}")
            self._socket = news["socket"]
            return self._socket
