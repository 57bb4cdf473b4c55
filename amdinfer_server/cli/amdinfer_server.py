"""The `amdinfer-server` command: the original executable's flags and ports, on our supervisor."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from amdinfer_server.cli.exits import run_command
from amdinfer_server.supervisor.main import serve
from amdinfer_server.supervisor.options import add_own_flags, boolean, parse_triton_flags, port_number

_USUAL_REPOSITORY = "/mnt/models"


def main(argv: Sequence[str] | None = None) -> int:
    flags = list(sys.argv[1:] if argv is None else argv)
    if "--help" in flags or "-h" in flags:
        parser = _parser()
        add_own_flags(parser)
        parser.print_help()
        return 0
    return run_command("amdinfer-server", lambda: _run(flags))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="amdinfer-server",
        description="Serve on amdinfer's ports, starting with no model loaded. Other flags go to Triton.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model-repository", metavar="FOLDER", help=f"where modelLoad looks (default: {_USUAL_REPOSITORY})")
    add("--http-port", type=port_number, default=8998, metavar="PORT", help="default: %(default)s")
    add("--grpc-port", type=port_number, default=50051, metavar="PORT", help="default: %(default)s")
    add("--metrics-port", type=port_number, metavar="PORT", help="serve Prometheus metrics on this port")
    for flags, text in [
        (
            ["--enable-repository-watcher", "--repository-monitoring"],
            "load and unload as the repository changes",
        ),
        (["--use-polling-watcher"], "accepted; the watcher always polls"),
        (["--repository-load-existing"], "load the repository's models at the start"),
    ]:
        add(*flags, nargs="?", const=True, default=False, type=boolean, metavar="BOOL", help=text)
    return parser


def _run(flags: list[str]) -> None:
    args, rest = _parser().parse_known_args(flags)
    options = parse_triton_flags(
        [
            f"--model-repository={args.model_repository or _USUAL_REPOSITORY}",
            f"--http-port={args.http_port}",
            f"--grpc-port={args.grpc_port}",
            f"--metrics-port={args.metrics_port}" if args.metrics_port else "--allow-metrics=false",
            "--model-control-mode=explicit",
            "--exit-on-error=false",
            *(["--load-model=*"] if args.repository_load_existing else []),
            *rest,
        ]
    )
    if not args.model_repository and not os.path.isdir(_USUAL_REPOSITORY):
        options.repositories.remove(_USUAL_REPOSITORY)

    def announce() -> None:
        # Launch scripts wait for these lines.
        for protocol, listener in (("gRPC", options.grpc), ("HTTP", options.http)):
            if listener:
                print(f"{protocol} server starting at port {listener.port}", flush=True)

    serve(options, announce, monitor=args.enable_repository_watcher)


if __name__ == "__main__":
    sys.exit(main())
