"""The clients that users make: one for each way to reach a server."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import partial

from amdinfer_client import _errors
from amdinfer_client._client import Client
from amdinfer_client._control.server import Server, current_server, native_address
from amdinfer_client._limits import DEFAULT_TIMEOUT
from amdinfer_client._protocols.tls import File, TlsFiles


class HttpClient(Client):
    """A client for Triton's HTTP port. `parallelism` is how many connections it keeps open."""

    def __init__(
        self,
        address: str,
        headers: Mapping[str, str] | None = None,
        parallelism: int = 32,
        *,
        transport: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        ca_file: File = None,
        cert_file: File = None,
        key_file: File = None,
    ) -> None:
        from amdinfer_client._protocols.http import HttpProtocol

        tls = TlsFiles(ca_file, cert_file, key_file)
        protocol = HttpProtocol(
            tls.secure(address),
            headers=headers,
            parallelism=parallelism,
            api_key=api_key,
            ssl_context=tls.ssl_context(),
        )
        super().__init__(protocol, transport, timeout, parallelism=parallelism)


class GrpcClient(Client):
    """A client for Triton's gRPC port."""

    def __init__(
        self,
        address: str,
        *,
        headers: Mapping[str, str] | None = None,
        transport: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        ca_file: File = None,
        cert_file: File = None,
        key_file: File = None,
    ) -> None:
        from amdinfer_client._protocols.grpc import GrpcProtocol

        tls = TlsFiles(ca_file, cert_file, key_file)
        protocol = GrpcProtocol(
            tls.secure(address), headers=headers, api_key=api_key, credentials=tls.grpc_credentials()
        )
        super().__init__(protocol, transport, timeout)


class NativeClient(Client):
    """A client for a `Server` of this process (by default the newest). It needs no open port."""

    def __init__(
        self,
        server: Server | None = None,
        *,
        transport: str = "auto",
        timeout: float | None = DEFAULT_TIMEOUT,
        api_key: str | None = None,
    ) -> None:
        from amdinfer_client._protocols.grpc import GrpcProtocol

        # A server that was passed in is kept alive. One that was only found still ends with its variable.
        self._server = server
        address = partial(_address_of, weakref.ref(server or current_server()))
        super().__init__(GrpcProtocol(address, api_key=api_key), transport, timeout, prefer_lane=True)


def _address_of(reference: weakref.ref[Server]) -> str:
    if (server := reference()) is None:
        raise _errors.ConnectionError("this client's Server was dropped; keep it in a variable")
    return native_address(server)
