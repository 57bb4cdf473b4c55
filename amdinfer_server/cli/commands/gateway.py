"""`amdinfer gateway`: amdinfer's own wire protocols, for callers that cannot change."""

from __future__ import annotations

import argparse
import os
import threading

from amdinfer_server.cli import arguments
from amdinfer_server.errors import InvalidRequest, require_extra

_EXIT_SECONDS = 3


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "gateway",
        help="serve amdinfer's HTTP, gRPC and WebSocket in front of a server",
        description="Speak the protocols of AMD Inference Server 0.3 and 0.4, and pass the work to a "
        "running server. Python scripts do not need this: they can import this package instead.",
    )
    add = parser.add_argument
    add("--port", type=int, default=8998, help="the port to listen on (default: %(default)s)")
    add(
        "--grpc-port",
        type=int,
        metavar="PORT",
        help="serve amdinfer's gRPC too, on this port (amdinfer's is 50051)",
    )
    add(
        "--api-version",
        choices=("0.3", "0.4"),  # Importing the client for these would make `--help` wait for NumPy.
        help="the callers' release, if a request does not show it (default: $AMDINFER_API_VERSION, or 0.3)",
    )
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add(
        "--server",
        default=arguments.DEFAULT_SERVER,
        metavar="HOST:PORT",
        help="the server's HTTP port, or grpc://HOST:PORT (default: %(default)s)",
    )
    add(
        "--api-key-file",
        metavar="FILE",
        help="require the key in FILE, and show it to the server (default: $AMDINFER_API_KEY, if set)",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from ORIGIN, such as https://app.example, connect; may be repeated",
    )
    add(
        "--max-body-mb",
        type=int,
        default=128,
        metavar="MB",
        help="the largest request (default: %(default)s)",
    )
    add(
        "--timeout",
        type=float,  # Unlike `arguments.seconds`, it takes inf. The client refuses what is not above 0.
        default=600,
        metavar="SECONDS",
        help="how long to wait for each answer of the server (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    import asyncio

    from amdinfer_client.admin import RELEASE_VARIABLE, chosen_release

    for flag, port in (("--port", args.port), ("--grpc-port", args.grpc_port or 0)):
        if not 0 <= port <= 65535:
            raise InvalidRequest(f"{flag} must be from 0 to 65535, not {port}")
    os.environ[RELEASE_VARIABLE] = args.api_version or chosen_release()
    if not 1 <= args.max_body_mb <= 2047:
        raise InvalidRequest(f"--max-body-mb must be from 1 to 2047, not {args.max_body_mb}")
    require_extra("gateway", "the gateway", "aiohttp")
    from amdinfer_server.gateway.app import Options, serve
    from amdinfer_server.supervisor.options import read_api_key

    options = Options(
        server=args.server,
        host=args.host,
        port=args.port,
        grpc_port=args.grpc_port,
        api_key=read_api_key(args.api_key_file),
        origins=args.allow_origin,
        max_body=args.max_body_mb << 20,
        timeout=args.timeout,
    )
    asyncio.run(serve(options))
    # Python joins its threads at exit, and one that waits for a stalled server would hold it for --timeout.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    deadline.daemon = True
    deadline.start()
