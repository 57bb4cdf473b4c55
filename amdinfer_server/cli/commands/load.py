"""`amdinfer load`: have a running server load a model or a worker."""

from __future__ import annotations

import argparse
from functools import partial

from amdinfer_server.cli import arguments
from amdinfer_server.cli.output import model_text, say, say_json
from amdinfer_server.errors import NotFound
from amdinfer_server.progress import waiting


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "load",
        "load a model into a running server",
        "Load a model of the server's repository, or a bundled worker, and wait until it is ready.\n"
        "Loading a model again picks up new versions and changes to its files, and fails no request.\n"
        "Other parameters make another endpoint, whose name is printed.",
        [
            "resnet-50",
            "resnet-50 --version 1           # roll back",
            "resnet-50 --param share=false   # one more instance",
            "--worker invertimage",
        ],
    )
    parser.add_argument("name", metavar="NAME", help="a folder in the server's repository")
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--version",
        type=_version,
        metavar="N",
        help="serve this version, also after a restart: a number, 'latest', or 'default' for the config's",
    )
    either("--worker", action="store_true", help="NAME is a bundled worker instead")
    arguments.add_parameter_flag(parser, "the load")
    arguments.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from amdinfer_client import ModelNotFoundError
    from amdinfer_client.admin import Admin
    from amdinfer_server.cli.served import describe
    from amdinfer_server.triton.backends import worker_names

    with arguments.connect(args) as client:
        control = Admin(client).control
        model_load = partial(control.model_load, version=args.version or "", switch=bool(args.version))
        load = control.worker_load if args.worker else model_load
        try:
            with waiting(f"loading {args.name}"):
                endpoint = load(args.name, dict(args.param), args.timeout)
        except ModelNotFoundError as error:
            if args.worker or args.version or args.name.lower() not in worker_names():
                raise
            raise NotFound(f"{error}. For the bundled worker of that name, add --worker") from None
        model = describe(client, endpoint)
    if args.json:
        say_json(model)
    else:
        say(model_text(model))


def _version(text: str) -> str:
    word = text.strip().lower()
    if not (word in ("latest", "default") or (word.isascii() and word.isdecimal())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 'latest' or 'default'")
    return word if word.isalpha() else word.lstrip("0") or "0"
