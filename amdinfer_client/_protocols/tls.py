"""The TLS options of the network clients, in the form that each protocol's library takes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from amdinfer_client import _errors

if TYPE_CHECKING:
    import ssl

File = str | os.PathLike[str] | None


class TlsFiles(NamedTuple):
    """PEM files: the authority to trust, and this client's own certificate and key."""

    ca_file: File
    cert_file: File
    key_file: File

    def secure(self, address: str) -> str:
        """`address`, with the TLS scheme if any file is given: a secret must not leave in the clear."""
        if not any(self):
            return address
        scheme, separator, rest = address.partition("://")
        if not separator:
            return f"https://{address}"
        if scheme.lower() not in ("https", "grpcs"):
            raise _errors.InvalidArgumentError(f"{address!r} does not use TLS; write https://{rest}")
        return address

    def ssl_context(self) -> ssl.SSLContext | None:
        import ssl

        if not any(self):
            return None
        if self.key_file and not self.cert_file:
            raise _errors.InvalidArgumentError("key_file needs cert_file as well")
        for file in self:
            _read(file)
        try:
            context = ssl.create_default_context(cafile=self.ca_file and os.fspath(self.ca_file))
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except ssl.SSLError as error:
            names = ", ".join(os.fspath(file) for file in self if file)
            raise _errors.FileReadError(f"TLS needs matching PEM files, but got {names}: {error}") from error
        return context

    def grpc_credentials(self) -> Any:
        # gRPC reports a bad file only as a failed connection, so `ssl` checks them first.
        if self.ssl_context() is None:
            return None
        import grpc

        return grpc.ssl_channel_credentials(
            _read(self.ca_file), _read(self.key_file or self.cert_file), _read(self.cert_file)
        )


def _read(file: File) -> bytes | None:
    if not file:
        return None
    try:
        return Path(file).read_bytes()
    except FileNotFoundError as error:
        raise _errors.FileNotFoundError(f"the TLS file {os.fspath(file)!r} does not exist") from error
    except OSError as error:
        raise _errors.FileReadError(f"cannot read the TLS file {os.fspath(file)!r}: {error}") from error
