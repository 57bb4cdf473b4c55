"""The `amdinfer` command."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

from amdinfer_server.cli import commands
from amdinfer_server.cli.exits import run_command

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="amdinfer",
        description="Serve models on Triton, and work with a running server.",
        epilog="Exit status: 0 done, 1 failed, 2 a bad argument or request, 3 no answer from the server.",
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").add_parser(subparsers)
    args = parser.parse_args(argv)
    if "run" in args:
        return run_command("amdinfer", lambda: args.run(args))
    if not args.version:
        parser.error("name a command; --help lists them")
    from importlib.metadata import version

    print("amdinfer-triton", version("amdinfer-triton"))
    return 0
