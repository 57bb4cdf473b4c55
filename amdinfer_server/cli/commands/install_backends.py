"""`amdinfer install-backends`: put our workers into a Triton that someone else runs."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.triton.backends import install_backends

log = logging.getLogger(__name__)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "install-backends",
        help="copy the workers into an existing Triton",
        description="Copy the workers into Triton's backend directory, replacing our earlier copies. "
        "The Python that runs Triton's Python backend must have amdinfer-triton installed.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="such as /opt/tritonserver/backends")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    directory: Path = args.directory.expanduser()
    if directory.exists() and not directory.is_dir():
        raise InvalidRequest(f"{directory} is not a folder; name Triton's backend directory")
    for name in install_backends(directory):
        print(directory / name)
    if not (directory / "python").is_dir():
        log.warning("%s has no 'python' backend, which these need beside them", directory)
