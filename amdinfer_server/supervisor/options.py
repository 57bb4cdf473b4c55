"""What the operator asks of the server: our own flags, and those of Triton's that we must know about."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.supervisor.front_options import FrontOptions, add_front_flags, read_front_flags

LOOPBACK = "127.0.0.1"
NETWORK_FLAG = "--expose-vulnerable-triton"


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    shared: bool = False
    """Whether other processes may listen on the same port."""


@dataclass
class Options:
    repositories: list[str] = field(default_factory=list)
    http: Listener | None = None
    grpc: Listener | None = None
    metrics: Listener | None = None
    grpc_tls: bool = False
    control_mode: str = "explicit"
    poll_seconds: float = 15
    startup_models: list[str] = field(default_factory=list)
    exit_on_error: bool = True
    drain_seconds: float = 30
    backend_directory: Path | None = None
    http_restrictions: list[str] = field(default_factory=list)
    grpc_restrictions: list[str] = field(default_factory=list)
    triton_flags: list[str] = field(default_factory=list)
    """Flags that we pass on unread."""
    triton: str | None = None
    allowed_folders: list[str] = field(default_factory=list)
    allow_urls: bool = False
    api_key: str | None = None
    expose_vulnerable_triton: bool = False
    fallback_provider: str | None = None
    hung_seconds: float = 120
    load_seconds: float = 600
    restart_limit: int = 5
    zombie_limit: int = 128
    endpoint_limit: int = 256
    queue_limit: int = 16384
    copy_limit_mb: int = 4096
    state_folder: Path = field(default_factory=lambda: _state_folder(None))
    config_name: str = ""
    front: FrontOptions = field(default_factory=FrontOptions)
    quiet: bool = False

    @property
    def has_repository_key(self) -> bool:
        """Whether the operator can call Triton's own load and unload."""
        rules = [*self.http_restrictions, *self.grpc_restrictions]
        return any("model-repository" in rule.partition(":")[0] for rule in rules)


def add_own_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("flags that amdinfer-triton adds").add_argument
    add("--triton", metavar="PATH", help="Triton's binary or folder, the PyTriton wheel, or 'embedded'")
    add(
        "--allow-dir",
        action="append",
        default=[],
        metavar="FOLDER",
        help="let requests name models and media in FOLDER, as well as in the repositories (repeatable)",
    )
    add("--allow-urls", action="store_true", help="let requests name http, https and rtsp URLs")
    add("--api-key-file", metavar="FILE", help="require the key in FILE (default: $AMDINFER_API_KEY, if set)")
    add(
        NETWORK_FLAG,
        action="store_true",
        help="let the embedded Triton listen beyond loopback, although it has known remote flaws",
    )
    add(
        "--fallback-provider",
        metavar="PROVIDER",
        help="run migraphx and xmodel on this ONNX Runtime provider where theirs is absent, such as cpu",
    )
    add(
        "--state-dir",
        metavar="FOLDER",
        help="keep chosen versions here (default: $AMDINFER_STATE_DIR, or ~/.local/state/amdinfer-triton)",
    )
    for flag, kind, default, text in [
        ("--hung-worker-secs", seconds, Options.hung_seconds, "replace a worker whose call takes longer"),
        ("--load-timeout-secs", seconds, Options.load_seconds, "fail a load that takes longer"),
        ("--restart-limit", _count, Options.restart_limit, "give up after this many restarts in a row"),
        ("--zombie-limit", _count, Options.zombie_limit, "restart Triton once it holds more dead workers"),
        ("--endpoint-limit", _count, Options.endpoint_limit, "the most model instances that loads may make"),
        ("--queue-limit", _count, Options.queue_limit, "the most requests that wait for a worker; 0 for any"),
        ("--copy-limit-mb", _count, Options.copy_limit_mb, "the most of one model to copy for its restarts"),
    ]:
        add(flag, type=kind, default=default, metavar="N", help=f"{text} (default: %(default)s)")
    add_front_flags(parser, boolean, seconds)


def read_own_flags(args: argparse.Namespace) -> Options:
    for folder in args.allow_dir:
        if not os.path.isdir(os.path.expanduser(folder)):
            raise InvalidRequest(f"--allow-dir names {folder!r}, which is not a folder")
    return Options(
        triton=args.triton,
        allowed_folders=[*map(os.path.expanduser, args.allow_dir), *_folders_from_environment()],
        allow_urls=args.allow_urls or os.environ.get("AMDINFER_ALLOW_URLS") == "1",
        api_key=read_api_key(args.api_key_file),
        expose_vulnerable_triton=args.expose_vulnerable_triton,
        fallback_provider=args.fallback_provider,
        hung_seconds=args.hung_worker_secs,
        load_seconds=args.load_timeout_secs,
        restart_limit=args.restart_limit,
        zombie_limit=args.zombie_limit,
        endpoint_limit=args.endpoint_limit,
        queue_limit=args.queue_limit,
        front=read_front_flags(args),
        copy_limit_mb=args.copy_limit_mb,
        state_folder=_state_folder(args.state_dir),
    )


def parse_triton_flags(argv: Sequence[str]) -> Options:
    """Read the command line of `tritonserver`."""
    parser = triton_parser()
    args, unread = parser.parse_known_args(argv)
    if args.allow_sagemaker or args.allow_vertex_ai:
        raise InvalidRequest(
            "Triton's SageMaker and Vertex AI endpoints cannot be locked; to use them, "
            "run Triton's own binary after `amdinfer install-backends`"
        )
    options = read_own_flags(args)
    options.triton_flags = unread
    options.repositories = args.model_repository
    options.config_name = args.model_config_name
    if args.model_config_name and any("://" in repository for repository in options.repositories):
        options.triton_flags.append(f"--model-config-name={args.model_config_name}")
    if args.allow_http:
        options.http = Listener(args.http_address, args.http_port, args.reuse_http_port)
    if args.allow_grpc:
        options.grpc = Listener(args.grpc_address, args.grpc_port, args.reuse_grpc_port)
        options.grpc_tls = args.grpc_use_ssl or args.grpc_use_ssl_mutual
        if options.grpc_tls:
            options.triton_flags += [
                "--grpc-use-ssl=true",
                f"--grpc-use-ssl-mutual={args.grpc_use_ssl_mutual}",
            ]
    if args.allow_metrics:
        options.metrics = Listener(args.metrics_address or args.http_address, args.metrics_port)
    options.control_mode = args.model_control_mode or "explicit"
    options.poll_seconds = args.repository_poll_secs
    # As in Triton, asking for explicit control with no --load-model starts empty.
    options.startup_models = args.load_model or ([] if args.model_control_mode == "explicit" else ["*"])
    options.exit_on_error = args.exit_on_error
    options.drain_seconds = args.exit_timeout_secs
    options.backend_directory = args.backend_directory
    options.http_restrictions = args.http_restricted_api
    options.grpc_restrictions = args.grpc_restricted_protocol
    return options


def triton_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tritonserver",
        usage="%(prog)s --model-repository FOLDER [flags]",
        description="Run Triton with the amdinfer workers, under a supervisor. It takes Triton's own flags.",
        allow_abbrev=False,
        add_help=False,
    )
    add_own_flags(parser)

    def add(*flags: str, **keywords: object) -> None:
        parser.add_argument(*flags, help=argparse.SUPPRESS, **keywords)  # type: ignore[arg-type]

    add("--model-repository", "--model-store", action="append", required=True)
    add("--model-control-mode", type=str.lower, choices=["none", "poll", "explicit"])
    add("--repository-poll-secs", type=seconds, default=Options.poll_seconds)
    add("--exit-timeout-secs", type=_count, default=Options.drain_seconds)
    add("--backend-directory", type=Path)
    add("--model-config-name", default="")
    for flag in ("--load-model", "--http-restricted-api", "--grpc-restricted-protocol"):
        add(flag, action="append", default=[])
    for service, number in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        add(f"--allow-{service}", type=boolean, default=True)
        add(f"--{service}-port", type=port_number, default=number)
        add(f"--{service}-address", default=None if service == "metrics" else LOOPBACK)
    add("--exit-on-error", type=boolean, default=True)
    for flag in ("reuse-http-port", "reuse-grpc-port", "grpc-use-ssl", "grpc-use-ssl-mutual"):
        add(f"--{flag}", type=boolean, default=False)
    for flag in ("--allow-sagemaker", "--allow-vertex-ai"):
        add(flag, type=boolean, default=False)
    return parser


def port_number(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "on", "1", "false", "off", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return word in ("true", "on", "1")


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _state_folder(given: str | None) -> Path:
    usual = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "amdinfer-triton")
    return Path(os.path.expanduser(given or os.environ.get("AMDINFER_STATE_DIR") or usual)).absolute()


def _folders_from_environment() -> list[str]:
    text = os.environ.get("AMDINFER_ALLOWED_DIRS") or "[]"
    try:
        folders = json.loads(text)
    except ValueError:
        folders = None
    if not isinstance(folders, list) or not all(isinstance(folder, str) and folder for folder in folders):
        raise InvalidRequest(f'AMDINFER_ALLOWED_DIRS must be a JSON list such as ["/data"], not {text!r}')
    return folders


def read_api_key(file: str | None) -> str | None:
    if file is None:
        if not (key := os.environ.get("AMDINFER_API_KEY")):
            return None
    else:
        try:
            key = webencodings.decode(Path(file).expanduser().read_bytes(), "utf-8")[0].strip()
        except OSError as error:
            raise InvalidRequest(f"cannot read the API key in {file}: {error.strerror}") from error
    if not re.fullmatch(r"[!-~]{1,512}", key):
        raise InvalidRequest("an API key must be 1 to 512 printable ASCII characters with no space")
    return key
