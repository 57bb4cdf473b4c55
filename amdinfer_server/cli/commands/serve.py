"""`amdinfer serve`: the `tritonserver` command with short flags and a quiet log."""

from __future__ import annotations

import argparse
import logging
from contextlib import ExitStack
from typing import TYPE_CHECKING

from amdinfer_server.cli import arguments
from amdinfer_server.cli.output import say, say_json
from amdinfer_server.progress import waiting
from amdinfer_server.supervisor.options import LOOPBACK, Listener, add_own_flags, port_number, read_own_flags

if TYPE_CHECKING:
    from amdinfer_server.supervisor.options import Options

_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "serve",
        "serve the models of a repository, or one model",
        "Serve a repository until Ctrl-C or SIGTERM, and print one result when its models are ready.\n"
        "A model file or a Hugging Face model is first added to a temporary repository.\n"
        "For Triton's own flags, such as TLS and tracing, use the tritonserver command.",
        [
            "",
            "models --watch",
            "models --model resnet-50 --http-port 9000",
            "model.onnx",
            "sentence-transformers/all-MiniLM-L6-v2",
        ],
    )
    add = parser.add_argument
    add(
        "repository",
        nargs="?",
        type=arguments.path,
        default=arguments.DEFAULT_REPOSITORY,
        metavar="REPOSITORY",
        help="a folder of models, a model file, or a Hugging Face name or folder (default: %(default)s)",
    )
    add("-m", "--model", action="append", metavar="NAME", help="load only this one at the start (repeatable)")
    add("--watch", action="store_true", help="follow models and versions as their folders come and go")
    add(
        "--exit-on-error",
        choices=["true", "false"],
        type=str.lower,
        default="true",
        help="whether a model that fails to load at the start ends the server (default: %(default)s)",
    )
    add("--host", default=LOOPBACK, help="the address to listen on (default: %(default)s)")
    for service, port in _PORTS.items():
        add(f"--{service}-port", type=port_number, default=port, metavar="PORT", help="default: %(default)s")
    add("-v", "--verbose", action="store_true", help="show Triton's whole log, not only its warnings")
    add_own_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from amdinfer_server.cli.lone_model import repository_for
    from amdinfer_server.supervisor.main import serve

    options = read_own_flags(args)
    options.http, options.grpc, options.metrics = (
        Listener(args.host, getattr(args, f"{service}_port")) for service in _PORTS
    )
    options.startup_models = args.model or ["*"]
    options.exit_on_error = args.exit_on_error == "true"
    options.quiet = not args.verbose
    if options.quiet:
        # Its one line of news would repeat ours.
        logging.getLogger("amdinfer_server.supervisor.main").setLevel(logging.WARNING)

    with repository_for(args.repository) as repository, ExitStack() as starting:
        options.repositories = [str(repository)]
        if options.quiet:
            starting.enter_context(waiting("starting Triton and loading the models"))

        def on_ready() -> None:
            starting.close()
            _announce(args, options)

        serve(options, on_ready, monitor=args.watch)


def _announce(args: argparse.Namespace, options: Options) -> None:
    from amdinfer_client import HttpClient
    from amdinfer_server.supervisor.network import Service

    addresses = {service: Service(service, getattr(options, service)).address for service in _PORTS}
    with HttpClient(addresses["http"], api_key=options.api_key) as client:
        models = sorted(client.modelList())
    if args.json:
        say_json({"models": models, **addresses})
        return
    say(
        f"serving {', '.join(models) or 'no models yet'}\n"
        f"  HTTP     {addresses['http']}\n"
        f"  gRPC     grpc://{addresses['grpc']}\n"
        f"  metrics  http://{addresses['metrics']}/metrics"
    )
