"""A server that belongs to this script: a supervisor in a child process, which runs Triton."""

from __future__ import annotations

import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import ClassVar

from amdinfer_client import _errors as errors
from amdinfer_client._control.supervisor import Supervisor

_servers: list[weakref.ref[Server]] = []


class _OnObjectOrClass:
    """amdinfer's repository setters are static. Called on the class, they apply to every server."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, server: Server | None, _: type) -> Callable[..., None]:
        return update_wrapper(partial(self._method, server), self._method)


class Server:
    """Triton with the amdinfer workers, on loopback, for as long as this object lives.

    Requests may name files in the working directory, beside the script, in the model repository, under
    $AMDINFER_ROOT and in `allow_dirs`, and any model or video that this script's own clients name.
    """

    _shared_repository: ClassVar[tuple[str, bool] | None] = None
    _all_monitor: ClassVar[bool] = False

    def __init__(
        self,
        *,
        allow_dirs: Iterable[str | os.PathLike[str]] = (),
        allow_urls: bool = False,
        fallback_provider: str | None = None,
    ) -> None:
        if isinstance(allow_dirs, str | os.PathLike):
            allow_dirs = [allow_dirs]
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        usual = [os.getcwd(), script and os.path.dirname(script), os.environ.get("AMDINFER_ROOT")]
        folders = [
            *(folder for folder in usual if folder and os.path.isdir(folder)),
            *map(_folder, allow_dirs),
        ]
        flags = [f"--model-repository={os.getcwd()}", *(f"--allow-dir={os.path.abspath(f)}" for f in folders)]
        flags += ["--allow-urls"] if allow_urls else []
        flags += [f"--fallback-provider={fallback_provider}"] if fallback_provider else []
        self._supervisor = Supervisor(flags)
        self._finalizer = weakref.finalize(self, self._supervisor.close)
        _servers.append(weakref.ref(self, _servers.remove))
        if Server._shared_repository and os.path.isdir(Server._shared_repository[0]):
            self.setModelRepository(*Server._shared_repository)
        if Server._all_monitor:
            self.enableRepositoryMonitoring(True)

    def startHttp(self, port: int) -> None:
        """Open the HTTP port, and return once it answers. Loaded endpoints are kept."""
        self._supervisor.listen("http", _port(port))

    def startGrpc(self, port: int) -> None:
        """Open the gRPC port, and return once it answers. Loaded endpoints are kept."""
        self._supervisor.listen("grpc", _port(port))

    def stopHttp(self) -> None:
        """Close the HTTP port, after the requests under way."""
        self._supervisor.listen("http", 0)

    def stopGrpc(self) -> None:
        """Close the gRPC port, after the requests under way."""
        self._supervisor.listen("grpc", 0)

    @_OnObjectOrClass
    def setModelRepository(
        self: Server | None,
        path: str | os.PathLike[str] | None = None,
        load_existing: bool = False,
        *,
        repository_path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Set where `modelLoad` looks, in place of the working directory. `repository_path` is 0.4's name."""
        if (chosen := repository_path if path is None else path) is None:
            raise TypeError("setModelRepository needs the repository's path")
        folder = _folder(chosen)
        if self is None:
            Server._shared_repository = (folder, load_existing)
        for server in [self] if self else _live_servers():
            server._supervisor.call("set_repository", path=folder, load_existing=bool(load_existing))

    @_OnObjectOrClass
    def enableRepositoryMonitoring(self: Server | None, use_polling: bool = True) -> None:
        """Load the repository's models, now and as they appear, and unload those that go. It always polls."""
        if self is None:
            Server._all_monitor = True
        for server in [self] if self else _live_servers():
            server._supervisor.call("monitor")

    def close(self) -> None:
        """Let requests finish, then stop. Harmless to repeat, and also done when the object is dropped."""
        self._finalizer()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def current_server() -> Server:
    """The newest live server of this process."""
    if not (servers := _live_servers()):
        raise errors.RuntimeError("this process has no Server; make one with amdinfer.Server() and keep it")
    return servers[-1]


def native_address(server: Server) -> str:
    """Where the server's gRPC is now, which with no port open is a private socket. Starts it if need be."""
    return server._supervisor.grpc_address()


def server_at(address: str) -> Supervisor | None:
    """The supervisor at a client's address, if this process owns it."""
    return next((server._supervisor for server in _live_servers() if server._supervisor.is_at(address)), None)


def _live_servers() -> list[Server]:
    servers = (reference() for reference in list(_servers))
    return [server for server in servers if server and not server._supervisor.is_closed]


def _folder(path: str | os.PathLike[str]) -> str:
    if not os.path.isdir(path):
        raise errors.FileNotFoundError(f"{os.fspath(path)!r} is not a folder")
    return os.path.abspath(path)


def _port(port: int) -> int:
    if not 0 < operator.index(port) < 65536:
        raise errors.InvalidArgumentError(f"a port is a number from 1 to 65535, not {port}")
    return operator.index(port)
