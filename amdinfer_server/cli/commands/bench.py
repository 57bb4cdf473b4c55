"""`amdinfer bench`: time a served model on each transport, or find its best config."""

from __future__ import annotations

import argparse
import contextlib
from dataclasses import asdict
from typing import Any

from amdinfer_server.cli import arguments
from amdinfer_server.cli.exits import FAILED
from amdinfer_server.cli.output import say, say_json, table, tensor_text
from amdinfer_server.errors import InvalidRequest, ServerError, require_extra

MAX_CONCURRENCY = 256
_PLOT_FORMATS = ("png", "svg", "pdf")
_FOR_TUNING = ("--p99", "--write", "--repository", "--max-seconds")
_NOT_FOR_TUNING = ("--server", "--api-key-file", "--ca-file", "--cert-file", "--key-file")


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "bench",
        "time a served model on each transport, or tune its config",
        "Send one request over and over, and report latency percentiles and throughput for each transport.\n"
        "The transports take turns, so that a noisy moment costs them all alike. Inputs that you do not\n"
        "give are made up.",
        [
            "resnet-50 --plot latency.png",
            "resnet-50 --input cat.jpg --concurrency 8 --transport lane",
            "minilm --shape 16,128",
            "--tune resnet-50 --p99 200 --write",
        ],
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="as `amdinfer models` lists it")
    add("-i", "--input", action="append", default=[], help="as for `amdinfer infer` (repeatable)")
    add(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="[NAME=]SHAPE",
        help="for made-up inputs: that one, or all that it fits (default: 1 row; 224 for other free axes)",
    )
    add(
        "-t",
        "--transport",
        choices=arguments.TRANSPORTS,
        action="append",
        help="time only this one, and fail if it cannot be used (repeatable)",
    )
    add("--seconds", type=arguments.seconds, default=2.0, help="for each transport (default: %(default)s)")
    add(
        "-c",
        "--concurrency",
        type=arguments.count,
        metavar="N",
        help="callers (default: 1; 1 to 64 with --tune)",
    )
    add("--copy", action="store_true", help="send ordinary arrays, not ones from shm.empty")
    add("--plot", type=arguments.path, metavar="FILE", help="draw the results in a .png, .svg or .pdf file")
    add("--raw", action="store_true", help="@FILE gives a text input the file's own bytes")
    add("--model-version", default="", metavar="N", help="default: the newest")
    arguments.add_parameter_flag(parser, "the request")
    add = parser.add_argument_group("tuning a model's config, on a server of its own").add_argument
    add("--tune", action="store_true", help="try instances, threads and batch sizes, and print the best")
    add(
        "--p99", type=_milliseconds, metavar="MS", help="the latency that 99 in 100 requests must keep within"
    )
    add("--write", action="store_true", help="store the best in the model's config.pbtxt")
    add("-r", "--repository", type=arguments.path, help=f"default: {arguments.DEFAULT_REPOSITORY}")
    add("--max-seconds", type=arguments.seconds, help=f"for all trials (default: {arguments.TUNING_SECONDS})")
    arguments.add_image_flags(parser)
    arguments.add_server_flags(parser)
    parser.set_defaults(run=run)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = text.rpartition("=")
    return name, arguments.shape(shape)


def _milliseconds(text: str) -> float:
    try:
        return arguments.seconds(text.strip().lower().removesuffix("ms"))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds above 0") from None


def run(args: argparse.Namespace) -> int:
    from amdinfer_server.cli.bench.measure import measure
    from amdinfer_server.cli.bench.workload import workload_for
    from amdinfer_server.cli.saving import whole_file

    _check(args)
    if args.tune:
        from amdinfer_server.cli.bench.tune_command import tune

        tune(args)
        return 0
    with arguments.connect(args) as client, contextlib.ExitStack() as stack:
        workload = workload_for(client, args.model, args)
        arrays, concurrency = workload.arrays, args.concurrency or 1
        transports = list(dict.fromkeys(args.transport or arguments.TRANSPORTS))
        picture = stack.enter_context(whole_file(args.plot)) if args.plot else None
        timings, refusals = measure(workload, transports, args.seconds, concurrency)
        if not timings:
            raise ServerError("; ".join(f"{transport}: {why}" for transport, why in refusals.items()))
        report = {
            "model": args.model,
            "concurrency": concurrency,
            "inputs": [{"name": n, "dtype": a.dtype.name, "shape": list(a.shape)} for n, a in arrays.items()],
            "input_bytes": workload.input_bytes,
            "transports": {timing.transport: asdict(timing.summary()) for timing in timings},
            "unavailable": refusals,
        }
        if args.json:
            say_json(report)
        else:
            say(_as_text(report))
        if picture:
            from amdinfer_server.cli.bench.plot import draw

            draw(timings, _title(report), picture, args.plot.suffix[1:].lower())
    return FAILED if args.transport and refusals else 0


def _check(args: argparse.Namespace) -> None:
    for flag in _NOT_FOR_TUNING if args.tune else _FOR_TUNING:
        if getattr(args, flag[2:].replace("-", "_")):
            why = "does not go with --tune, which runs a server of its own" if args.tune else "needs --tune"
            raise InvalidRequest(f"{flag} {why}")
    if args.tune and not args.p99:
        raise InvalidRequest("--tune needs the latency to keep within, in milliseconds, such as --p99 50")
    if args.tune and (args.plot or len(args.transport or ()) > 1):
        raise InvalidRequest("--tune takes no --plot, and at most one --transport")
    if (args.concurrency or 1) > MAX_CONCURRENCY:
        raise InvalidRequest(f"--concurrency can be up to {MAX_CONCURRENCY}, not {args.concurrency}")
    if args.plot and args.plot.suffix[1:].lower() not in _PLOT_FORMATS:
        raise InvalidRequest(f"--plot must end in .{', .'.join(_PLOT_FORMATS)}")
    if args.plot:
        require_extra("plot", "a plot", "matplotlib")


def _title(report: dict[str, Any]) -> str:
    callers = "1 caller" if report["concurrency"] == 1 else f"{report['concurrency']} callers"
    return f"{report['model']}: {report['input_bytes']:,} bytes in each request, {callers}"


def _as_text(report: dict[str, Any]) -> str:
    rows = [["transport", "requests", "p50 ms", "p90 ms", "p99 ms", "max ms", "requests/s", "input MB/s"]]
    notes = [f"{transport} was not timed: {why}" for transport, why in report["unavailable"].items()]
    for transport, each in report["transports"].items():
        latencies = [f"{each[key]:.3f}" for key in ("p50_ms", "p90_ms", "p99_ms", "max_ms")]
        rates = [f"{each['requests_per_second']:.1f}", f"{each['input_bytes_per_second'] / 1e6:.1f}"]
        rows.append([transport, str(each["requests"]), *latencies, *rates])
        if not each["same_answer"]:
            notes.append(
                f"{transport} gave another answer than {rows[1][0]}; is the model random or stateful?"
            )
    if min(each["requests"] for each in report["transports"].values()) < 100:
        notes.append("p99 needs 100 requests or more to mean much; raise --seconds")
    inputs = [f"  {tensor_text(each)}" for each in report["inputs"]]
    return "\n".join([_title(report), *inputs, table(rows, numeric=range(1, 8)), *notes])
