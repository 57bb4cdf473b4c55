"""Flags and value types that several subcommands share."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from amdinfer_server.supervisor.options import seconds

if TYPE_CHECKING:
    from amdinfer_client import Client

DEFAULT_REPOSITORY = "model_repository"
DEFAULT_SERVER = "127.0.0.1:8000"
SERVER_VARIABLE = "AMDINFER_SERVER"
TUNING_SECONDS = 300

# Repeated here, as importing their modules would load NumPy for every `--help`.
TRANSPORTS = ("wire", "triton-shm", "reference", "lane")
PIXEL_SCALES = ("imagenet", "unit", "signed", "raw")


def add_command(
    subparsers: argparse._SubParsersAction, name: str, summary: str, description: str, examples: list[str]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name,
        help=summary,
        description=description,
        epilog="examples:\n" + "\n".join(f"  amdinfer {name} {example}".rstrip() for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    return parser


def add_server_flags(parser: argparse.ArgumentParser, timeout: float = 600) -> None:
    add = parser.add_argument_group("reaching the server").add_argument
    add(
        "-s",
        "--server",
        metavar="ADDRESS",
        help=f"HOST:PORT for HTTP, or grpc://HOST:PORT (default: ${SERVER_VARIABLE}, else {DEFAULT_SERVER})",
    )
    add("--timeout", type=seconds, default=timeout, metavar="SECONDS", help="default: %(default)s")
    add("--api-key-file", metavar="FILE", help="send the key in FILE (default: $AMDINFER_API_KEY, if set)")
    add("--ca-file", metavar="FILE", help="use TLS, and trust this authority")
    add("--cert-file", metavar="FILE", help="this client's certificate, for mutual TLS")
    add("--key-file", metavar="FILE", help="that certificate's private key")


def add_parameter_flag(parser: argparse.ArgumentParser, whose: str) -> None:
    parser.add_argument(
        "-p",
        "--param",
        type=key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"a parameter of {whose} (repeatable)",
    )


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("turning an image into a tensor").add_argument
    add_pixels_flag(parser)
    add(
        "--fit",
        choices=["crop", "stretch"],
        help="how it takes a fixed size (default: crop with imagenet, else stretch)",
    )
    add("--bgr", action="store_true", help="blue first, for a model that was trained through OpenCV")


def add_pixels_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pixels",
        choices=PIXEL_SCALES,
        type=str.lower,
        help="what the model wants of an image: ImageNet's mean and deviation, 0 to 1, -1 to 1, or 0 to 255",
    )


def named_server(args: argparse.Namespace) -> str | None:
    return args.server or os.environ.get(SERVER_VARIABLE) or None


def connect(args: argparse.Namespace) -> Client:
    from amdinfer_client import GrpcClient, HttpClient
    from amdinfer_server.supervisor.options import read_api_key

    address = (named_server(args) or DEFAULT_SERVER).strip()
    kind = GrpcClient if address.lower().startswith(("grpc://", "grpcs://")) else HttpClient
    return kind(
        address,
        timeout=args.timeout,
        api_key=read_api_key(args.api_key_file),
        ca_file=args.ca_file,
        cert_file=args.cert_file,
        key_file=args.key_file,
    )


def request_parameters(pairs: list[tuple[str, str]]) -> dict[str, bool | int | float | str]:
    """A value is a bool or a number only if it is written exactly as one, so 007 and 1.10 stay text."""

    def typed(text: str) -> bool | int | float | str:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
        if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text:
            return float(text)
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text

    return {key: typed(value) for key, value in pairs}


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.strip(), value


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    """Such as 1,3,224,224 or 1x3x224x224. A word or -1 is an axis that varies, and becomes -1."""
    sizes = text.strip().strip("[](), ")
    separator = r"\s*,\s*|(?<=[0-9N])[xX](?=[0-9N])"
    if "," not in sizes:  # Or the Bx3 of Bx3x224x224 would pass for one word.
        separator += r"|x(?=[0-9]|[A-Z](?:x|$))"
    axes = re.split(separator, sizes)
    if not all(re.fullmatch(r"[1-9][0-9]{0,17}|-1|[A-Za-z_]\w*", axis) for axis in axes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1,3,224,224")
    return tuple(int(axis) if axis.isdecimal() else -1 for axis in axes)


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))
