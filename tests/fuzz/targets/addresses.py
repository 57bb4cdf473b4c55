"""Addresses, headers, and the values of command-line flags."""

import argparse
import contextlib

from amdinfer_client._errors import InvalidArgumentError
from amdinfer_client._protocols.common import parse_address
from amdinfer_client._protocols.headers import HTTP, joined
from amdinfer_server.cli import arguments

SEEDS = [
    *(b"localhost:8000", b"https://b\xc3\xbccher.example/v1/", b"grpc://[::1]:8001", b"unix:/run/a b"),
    *(b"Name=value", b"[1, 3, 224, N]", b"1x3x8", b"1.5", b"rate=0.25"),
]


def check(data):
    text = data.decode(errors="surrogateescape")
    with contextlib.suppress(InvalidArgumentError):
        address = parse_address(text)
        if not address.unix_path:
            # These go into a request's head, and the host goes to the resolver as IDNA.
            assert all("!" <= character <= "~" for character in address.authority + address.prefix)
            address.host.encode("idna")
            assert 0 < address.port < 65536
        assert "\0" not in address.unix_path
    with contextlib.suppress(InvalidArgumentError):
        joined(HTTP, dict([text.partition("=")[::2]]))
        assert not set(text) & set("\r\n\0")
    for read in (arguments.shape, arguments.seconds, arguments.count):
        with contextlib.suppress(argparse.ArgumentTypeError, ValueError):  # argparse reports both.
            read(text)
    with contextlib.suppress(argparse.ArgumentTypeError):
        arguments.request_parameters([arguments.key_and_value(text)])
