"""`amdinfer unload`: take models out of a running server."""

from __future__ import annotations

import argparse

from amdinfer_server.cli import arguments
from amdinfer_server.cli.output import say, say_json
from amdinfer_server.errors import ServerError
from amdinfer_server.progress import waiting

_MOST_INSTANCES = 1024


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "unload",
        "unload a model from a running server",
        "Unload every instance of each model. Its files stay in the repository.",
        ["resnet-50"],
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="as `amdinfer models` lists it")
    arguments.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from amdinfer_server.cli.served import Catalogue, not_loaded

    models = list(dict.fromkeys(args.models))
    with arguments.connect(args) as client:
        catalogue = Catalogue(client)
        known = [*catalogue.versions, *(failure["name"] for failure in catalogue.failed())]
        for model in models:
            if model not in known:
                raise not_loaded(model, list(catalogue.versions))
        for model in models:
            with waiting(f"unloading {model}"):
                # Each call takes one instance away.
                for _ in range(_MOST_INSTANCES):
                    client.modelUnload(model)
                    if model not in client.modelList():
                        break
                else:
                    raise ServerError(f"'{model}' is still loaded; another client may have loaded it again")
            if not args.json:
                say(f"unloaded {model}")
    if args.json:
        say_json({"unloaded": models})
