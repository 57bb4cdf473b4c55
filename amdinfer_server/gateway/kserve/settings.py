"""All that a gateway process is told by its supervisor. It comes on standard input, since it holds keys."""

from __future__ import annotations

import json
import ssl
from dataclasses import asdict, dataclass, field
from typing import Any

MIB = 1 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_STRINGS = 1 << 22
"""In one BYTES tensor."""
SLOW_STEPS = 20
"""A whole body or reply may take this many times `request_seconds`."""


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 2047 * MIB
    inflated_bytes: int = 512 * MIB
    in_flight_bytes: int = 0
    """0 until the supervisor has looked at the machine."""
    connections: int = 2048
    request_seconds: float = 30
    """For a request's headers, and for each MiB of a body or a reply."""
    idle_seconds: float = 300
    queue: int = 0


@dataclass(frozen=True)
class Tls:
    certificate: str
    key: str
    authority: str = ""
    """If set, callers must show a certificate that it has signed."""

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key, password=bytes)  # Never a prompt.
        context.set_alpn_protocols(["http/1.1"])
        if self.authority:
            context.load_verify_locations(self.authority)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True)
class Settings:
    limits: Limits
    triton: dict[str, str]
    """The paths of the private Triton's sockets: "http", "grpc" and "metrics"."""
    supervisor: str
    pulses: str
    locks: list[str]
    """The flags that restrict the private Triton's APIs."""
    api_key: str | None = None
    sockets: dict[str, int] = field(default_factory=dict)
    """The inherited listeners for "http" and "metrics"."""
    grpc_address: str = ""
    grpc_options: dict[str, int] = field(default_factory=dict)
    compresses_grpc: bool = False
    http_tls: Tls | None = None
    grpc_tls: Tls | None = None
    http_body_bytes: int = 0
    """Triton's own --http-max-input-size, if that is given."""
    json_nan: str = "bare"
    passes_headers: list[str] = field(default_factory=list)
    """The protocols on which Triton reads a request's headers, for tracing or as parameters."""
    shares_memory_remotely: bool = False

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Settings:
        fields: dict[str, Any] = json.loads(line)
        fields["limits"] = Limits(**fields["limits"])
        for name in ("http_tls", "grpc_tls"):
            fields[name] = fields[name] and Tls(**fields[name])
        return cls(**fields)
