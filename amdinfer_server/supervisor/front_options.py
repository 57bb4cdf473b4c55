"""The gateway's flags, and those of Triton's that the gateway takes over from it."""

from __future__ import annotations

import argparse
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.gateway.kserve.settings import MIB, Limits, Tls

WAIVER_FLAG = "--allow-no-key"
_GRPC_OPTIONS = {
    "--grpc-keepalive-time": "grpc.keepalive_time_ms",
    "--grpc-keepalive-timeout": "grpc.keepalive_timeout_ms",
    "--grpc-keepalive-permit-without-calls": "grpc.keepalive_permit_without_calls",
    "--grpc-http2-max-pings-without-data": "grpc.http2.max_pings_without_data",
    "--grpc-http2-min-recv-ping-interval-without-data": "grpc.http2.min_ping_interval_without_data_ms",
    "--grpc-http2-max-ping-strikes": "grpc.http2.max_ping_strikes",
    "--grpc-max-connection-age": "grpc.max_connection_age_ms",
    "--grpc-max-connection-age-grace": "grpc.max_connection_age_grace_ms",
}
_LIMITS = [
    ("--max-body-mb", "body_bytes", "the largest request"),
    ("--max-inflated-mb", "inflated_bytes", "the largest compressed request, once it is decompressed"),
    ("--max-in-flight-mb", "in_flight_bytes", "the memory of all requests under way"),
    ("--max-connections", "connections", "the most connections to each port"),
    ("--request-timeout-secs", "request_seconds", "the time for a request's headers, and for each MiB"),
    ("--idle-timeout-secs", "idle_seconds", "close a connection that is idle for longer"),
]


@dataclass
class FrontOptions:
    is_on: bool | None = None
    """None leaves it to the kind of Triton."""
    processes: int = 0
    limits: Limits = field(default_factory=Limits)
    tls: Tls | None = None
    json_nan: str = "bare"
    waives_key: bool = False
    given: list[str] = field(default_factory=list)
    """The flags that only a gateway can honour."""


@dataclass
class TakenFlags:
    rest: list[str]
    grpc_tls: Tls | None
    grpc_options: dict[str, int]
    compresses_grpc: bool
    passes_headers: list[str]
    http_body_bytes: int


def add_front_flags(
    parser: argparse.ArgumentParser, boolean: Callable[[str], bool], seconds: Callable[[str], float]
) -> None:
    add = parser.add_argument_group("flags of the gateway, the server's front door").add_argument
    add("--gateway", type=boolean, metavar="BOOL", help="put it before Triton (default: if that is embedded)")
    add(WAIVER_FLAG, action="store_true", help="listen beyond loopback with no API key")
    add("--gateway-processes", type=_positive, metavar="N", help="(default: one for four cores, up to 4)")
    add("--http-server-cert", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--http-server-key", metavar="FILE", help="its key (default: in the same file)")
    add("--http-root-cert", metavar="FILE", help="require client certificates that this one has signed")
    add(
        "--json-nan",
        choices=["bare", "null", "string"],
        help="how JSON gives NaN and infinity (default: bare)",
    )
    for flag, name, text in _LIMITS:
        usual = getattr(Limits, name) // (MIB if flag.endswith("-mb") else 1) or "half of what is free"
        add(
            flag,
            type=seconds if flag.endswith("-secs") else _positive,
            metavar="N",
            help=f"{text} (default: {usual})",
        )


def read_front_flags(args: argparse.Namespace) -> FrontOptions:
    def value(flag: str) -> object:
        return getattr(args, flag[2:].replace("-", "_"))

    limits = {
        name: value(flag) * (MIB if flag.endswith("-mb") else 1)  # type: ignore[operator]
        for flag, name, _ in _LIMITS
        if value(flag)
    }
    tls = None
    if args.http_server_cert or args.http_server_key or args.http_root_cert:
        tls = _checked_tls("http", args.http_server_cert, args.http_server_key, args.http_root_cert)
    own = ["--gateway-processes", "--http-server-cert", "--json-nan", *(flag for flag, _, _ in _LIMITS)]
    return FrontOptions(
        is_on=args.gateway,
        processes=args.gateway_processes or 0,
        limits=Limits(**limits),
        tls=tls,
        json_nan=args.json_nan or "bare",
        waives_key=args.allow_no_key,
        given=list(filter(value, own)),
    )


def take_triton_flags(flags: list[str], boolean: Callable[[str], bool]) -> TakenFlags:
    parser = argparse.ArgumentParser(prog="tritonserver", allow_abbrev=False, add_help=False, usage="")
    for flag, option in _GRPC_OPTIONS.items():
        parser.add_argument(flag, dest=option, type=boolean if flag.endswith("-calls") else int)
    for flag in ("--grpc-use-ssl", "--grpc-use-ssl-mutual"):
        parser.add_argument(flag, type=boolean)
    for flag in ("--grpc-server-cert", "--grpc-server-key", "--grpc-root-cert"):
        parser.add_argument(flag)
    levels = ["none", "low", "medium", "high"]
    parser.add_argument(
        "--grpc-infer-response-compression-level", dest="level", type=str.lower, choices=levels
    )
    parser.add_argument("--http-max-input-size", type=int, default=0)
    args, rest = parser.parse_known_args(flags)
    rest += [f"--http-max-input-size={args.http_max_input_size}"] * bool(args.http_max_input_size)
    tls = None
    if args.grpc_use_ssl_mutual and not args.grpc_root_cert:
        raise InvalidRequest("--grpc-use-ssl-mutual needs --grpc-root-cert")
    if args.grpc_use_ssl or args.grpc_use_ssl_mutual:
        authority = args.grpc_use_ssl_mutual and args.grpc_root_cert
        tls = _checked_tls("grpc", args.grpc_server_cert, args.grpc_server_key, authority)
    options = {
        name: int(given) for name in _GRPC_OPTIONS.values() if (given := getattr(args, name)) is not None
    }
    passes_headers = [
        protocol
        for protocol in ("http", "grpc")
        if any(flag.startswith(("--trace", f"--{protocol}-header-forward-pattern")) for flag in rest)
    ]
    return TakenFlags(rest, tls, options, args.level in levels[1:], passes_headers, args.http_max_input_size)


def _checked_tls(protocol: str, certificate: str | None, key: str | None, authority: str | None) -> Tls:
    if not certificate:
        raise InvalidRequest(f"TLS needs a certificate; give --{protocol}-server-cert")
    files = [certificate, key or certificate, authority]
    tls = Tls(*(os.path.abspath(os.path.expanduser(file)) if file else "" for file in files))
    try:
        tls.context()
    except (OSError, ssl.SSLError) as error:
        raise InvalidRequest(
            f"cannot use {', '.join(dict.fromkeys(filter(None, files)))} for TLS ({error.strerror}); "
            f"--{protocol}-server-cert, --{protocol}-server-key and --{protocol}-root-cert take PEM files, "
            "and the key must be the certificate's and have no password"
        ) from error
    return tls


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
