"""`amdinfer models`: what a server has loaded."""

from __future__ import annotations

import argparse
import contextlib

from amdinfer_server.cli import arguments
from amdinfer_server.cli.output import failure_text, model_text, say, say_json
from amdinfer_server.errors import NotFound


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "models",
        "list the loaded models and their tensors",
        "List a server's models with their versions, inputs and outputs; -1 is an axis of any size.\n"
        "Those that failed to load follow, with the cause.",
        ["", "resnet-50 --json", "--server grpc://127.0.0.1:8001"],
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all that are loaded")
    arguments.add_server_flags(parser, timeout=30)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from amdinfer_server.cli.served import Catalogue

    with arguments.connect(args) as client:
        catalogue = Catalogue(client)
        models = [catalogue.describe(name) for name in args.models]
        if not args.models:
            for name in sorted(catalogue.versions):
                with contextlib.suppress(NotFound):  # It was unloaded just now.
                    models.append(catalogue.describe(name))
    failed = [] if args.models else catalogue.failed()
    if args.json:
        say_json({"models": models, "failed": failed})
    else:
        say("\n".join([*map(model_text, models), *map(failure_text, failed)]) or "no models are loaded")
