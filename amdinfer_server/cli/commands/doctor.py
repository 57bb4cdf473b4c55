"""`amdinfer doctor`: what works here, what does not, and the fix."""

from __future__ import annotations

import argparse
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

from amdinfer_server.cli import arguments
from amdinfer_server.cli.exits import FAILED, UNREACHABLE
from amdinfer_server.cli.output import say, say_json
from amdinfer_server.progress import waiting

if TYPE_CHECKING:
    from amdinfer_server.cli.doctor import Finding


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "doctor",
        "check this machine, and which transports a server allows",
        "Check Triton, NumPy and the devices here. Then try each transport to each model of the server,\n"
        "and say why one does not work and what to change. No model is run and nothing is downloaded.\n"
        "Run it where your client runs: the answer depends on the host, the container and the user.",
        ["", "resnet-50 --server 127.0.0.1:9000", "--only server --require-zero-copy"],
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="default: all that the server has loaded")
    add("--only", choices=["machine", "server"], help="leave the other half out")
    add("--require-zero-copy", action="store_true", help="fail if a model's tensors would be copied")
    add("--triton", metavar="PATH", help="the Triton to check, as for `amdinfer serve`")
    arguments.add_server_flags(parser, timeout=10)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from amdinfer_client import ConnectionError, TimeoutError
    from amdinfer_server.cli.doctor import FAIL, NOTE, Finding, machine, server

    sections: dict[str, list[Finding]] = {}
    models: dict[str, server.ModelReport] = {}
    status = 0
    if args.only != "server":
        with waiting("checking this machine"):
            sections["machine"] = machine.examine(args.triton)
    if args.only != "machine":
        try:
            with arguments.connect(args) as client, waiting("trying the server"):
                sections["server"], models = server.examine(client, args.models)
        except (ConnectionError, TimeoutError) as error:
            expected = arguments.named_server(args) or args.models or args.only or args.require_zero_copy
            fix = "start one with `amdinfer serve`, or name one with --server (grpc://HOST:PORT for gRPC)"
            sections["server"] = [Finding("server", FAIL if expected else NOTE, str(error), fix)]
            status = UNREACHABLE if expected else 0

    if args.json:
        parts = {title: [asdict(finding) for finding in findings] for title, findings in sections.items()}
        say_json({**parts, "models": {name: asdict(report) for name, report in models.items()}})
    else:
        for title, findings in sections.items():
            _show("This machine" if title == "machine" else "The server", findings)
        for name, report in models.items():
            _show(
                f"{name}: {'zero-copy' if report.zero_copy else 'NOT zero-copy'} from here", report.transports
            )
    has_failed = any(finding.status == FAIL for findings in sections.values() for finding in findings)
    copies = args.require_zero_copy and not all(report.zero_copy for report in models.values())
    return status or (FAILED if has_failed or copies else 0)


def _show(title: str, findings: list[Finding]) -> None:
    say(title)
    for finding in findings:
        head = f"  {finding.status:<5}{finding.subject:<12}"
        for text in (finding.detail, f"fix: {finding.fix}" if finding.fix else ""):
            for line in textwrap.wrap(text, 90, break_long_words=False, break_on_hyphens=False):
                say(head + line)
                head = " " * len(head)
