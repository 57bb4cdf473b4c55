"""Where Triton listens, and the checks that come before it tries to."""

from __future__ import annotations

import errno
import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.supervisor.options import NETWORK_FLAG, Listener, Options

_UNIX = "unix:"
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Service:
    """One of Triton's three servers: "http", "grpc" or "metrics"."""

    name: str
    listener: Listener

    @property
    def socket_path(self) -> str | None:
        if not self.listener.host.startswith(_UNIX):
            return None
        path = self.listener.host.removeprefix(_UNIX)
        return f"{path}:{self.listener.port}" if self.name == "grpc" else path

    @property
    def address(self) -> str:
        """Where a client on this machine finds it."""
        if self.socket_path:
            return _UNIX + self.socket_path
        host = _WILDCARDS.get(self._host, self._host)
        return f"[{host}]:{self.listener.port}" if ":" in host else f"{host}:{self.listener.port}"

    @property
    def bound_address(self) -> str:
        """As gRPC takes it."""
        host = f"[{self._host}]" if ":" in self._host else self._host
        return self.address if self.socket_path else f"{host}:{self.listener.port}"

    @property
    def _host(self) -> str:
        return self.listener.host.removeprefix("ipv6:").strip("[]")

    def flags(self) -> list[str]:
        name, listener = self.name, self.listener
        flags = [f"--{name}-address={listener.host}", f"--{name}-port={listener.port}"]
        return [*flags, f"--reuse-{name}-port=true"] if listener.shared else flags

    def is_local(self) -> bool:
        return bool(self.socket_path) or all(
            ipaddress.ip_address(info[4][0]).is_loopback for info in self._resolve()
        )

    def require_free(self) -> None:
        """Triton would find out only after loading every model."""
        if not (self.socket_path or self.listener.shared):
            self.bind().close()

    def bind(self) -> socket.socket:
        """A socket at its address, which does not listen yet."""
        family, *_, address = (socket.AF_UNIX, self.socket_path) if self.socket_path else self._resolve()[0]
        bound = socket.socket(family)
        try:
            if not self.socket_path:
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, self.listener.shared)
            elif Path(self.socket_path).is_socket() and not self.is_open():
                Path(self.socket_path).unlink()
            bound.bind(address)
            return bound
        except OSError as error:
            bound.close()
            cause = "the port is taken" if error.errno == errno.EADDRINUSE else error.strerror
            raise ServerError(
                f"cannot listen on {self.listener.host}:{self.listener.port} for {self.name}: {cause}; "
                f"free it, or choose another (--{self.name}-port)"
            ) from error

    def connect(self) -> socket.socket:
        if not self.socket_path:
            return socket.create_connection((_WILDCARDS.get(self._host, self._host), self.listener.port), 5)
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(5)
        try:
            connection.connect(self.socket_path)
        except OSError:
            connection.close()
            raise
        return connection

    def is_open(self) -> bool:
        try:
            self.connect().close()
        except OSError:
            return False
        return True

    def _resolve(self) -> list[tuple]:
        try:
            return socket.getaddrinfo(self._host, self.listener.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InvalidRequest(
                f"--{self.name}-address={self.listener.host} is unusable: {error}"
            ) from error


def plan_services(options: Options, workspace: Path) -> dict[str, Service]:
    """The operator's services, and a private socket where the supervisor could not otherwise reach Triton."""
    listeners = {"http": options.http, "grpc": options.grpc, "metrics": options.metrics}
    for name in (admin_protocol(options), "metrics"):
        listeners[name] = listeners[name] or Listener(f"{_UNIX}{workspace}/{name}", 1)
    return {name: Service(name, listener) for name, listener in listeners.items() if listener}


def admin_protocol(options: Options) -> str:
    """gRPC where we can: over HTTP a load holds up the other connections of one of Triton's threads."""
    return "http" if options.grpc_tls else "grpc"


def check_services(services: list[Service], may_leave_loopback: bool) -> None:
    for index, service in enumerate(services):
        if not may_leave_loopback and not service.is_local():
            raise InvalidRequest(
                f"--{service.name}-address={service.listener.host} would put the embedded Triton 2.51 on a "
                "network, and it has known remote flaws. Use --gateway=true or Triton 2.70 or later "
                f"(--triton), or accept the risk with {NETWORK_FLAG}"
            )
        for other in services[:index]:
            if other.address == service.address:
                raise InvalidRequest(f"{other.name} and {service.name} cannot both use {service.address}")
