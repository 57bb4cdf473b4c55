"""The work of `amdinfer bench --tune`."""

from __future__ import annotations

import argparse
import time
from dataclasses import asdict
from typing import Any

import amdinfer_client
from amdinfer_server.cli import arguments
from amdinfer_server.cli.bench.model_folder import ModelFolder
from amdinfer_server.cli.bench.trials import Goal, Trial, private_trials
from amdinfer_server.cli.bench.tuning import Tuning, settings_of
from amdinfer_server.cli.bench.workload import workload_for
from amdinfer_server.cli.output import say, say_json, table
from amdinfer_server.errors import ServerError

_CALLERS = (1, 2, 4, 8, 16, 32, 64)


def tune(args: argparse.Namespace) -> None:
    model = ModelFolder(args.model, args.repository or arguments.path(arguments.DEFAULT_REPOSITORY))
    if args.write:
        model.check_writable()
    goal = Goal(
        args.p99,
        [args.concurrency] if args.concurrency else _CALLERS,
        args.transport[0] if args.transport else "auto",
        args.seconds,
        time.monotonic() + (args.max_seconds or arguments.TUNING_SECONDS),
        args.model_version,
    )
    with private_trials(model, goal, lambda client, name: workload_for(client, name, args)) as trials:
        try:
            tuning = Tuning(model, trials, goal, args.timeout)
        except amdinfer_client.TimeoutError as error:
            raise ServerError(
                f"not even one trial ended ({error}); raise --max-seconds or --timeout"
            ) from None
        tuning.search()
    best = tuning.best
    report: dict[str, Any] = {
        "model": model.path.name,
        "p99_limit_ms": args.p99,
        "trials": list(map(_described, tuning.tried)),
        "best": _described(best) if best.is_within_p99 else None,
        "config": best.change.applied_to("") if best.is_within_p99 else "",
        "written": None,
        "notes": tuning.notes + _cautions(best, tuning.tried[0]),
    }
    try:
        if args.write and report["config"]:
            model.write(best.change)
            report["written"] = str(model.file)
    finally:  # The findings are worth having even if they cannot be stored.
        if args.json:
            say_json(report)
        else:
            say(_as_text(report, str(model.file)))
    if not best.is_within_p99:
        raise ServerError(
            f"no config kept the p99 within {args.p99:g} ms; the least was {best.summary.p99_ms:.3f} ms. "
            f"Raise --p99{', or lower --concurrency' * bool(args.concurrency)}"
        )


def _described(trial: Trial) -> dict[str, Any]:
    figures = {key: value for key, value in asdict(trial.summary).items() if key != "same_answer"}
    callers = {"concurrency": trial.callers, "within_p99": trial.is_within_p99}
    return settings_of(trial.signature) | callers | figures


def _cautions(best: Trial, present: Trial) -> list[str]:
    notes = []
    if best.summary.requests < 100:
        notes.append("p99 needs 100 requests or more to mean much; raise --seconds")
    if (limit := best.signature.max_batch_size) < present.signature.max_batch_size:
        notes.append(f"with this max_batch_size, a request of more than {limit} rows is refused")
    if best.change.batch_size and best.change.takes_any_rows:
        notes.append(
            "max_batch_size vouches that rows are independent; remove it for a version that mixes them"
        )
    return notes


def _as_text(report: dict[str, Any], file: str) -> str:
    rows = [["instances", "threads", "batch size", "callers", "p50 ms", "p99 ms", "requests/s", ""]]
    for each in report["trials"]:
        marks = {
            "present": each is report["trials"][0],
            "best": each == report["best"],
            "over the p99": not each["within_p99"],
        }
        rows.append(
            [
                *(str(each[key] or "-") for key in ("instances", "threads", "batch_size", "concurrency")),
                *(f"{each[key]:.3f}" for key in ("p50_ms", "p99_ms")),
                f"{each['requests_per_second']:.1f}",
                ", ".join(mark for mark, applies in marks.items() if applies),
            ]
        )
    title = f"{report['model']}: the most requests a second within a p99 of {report['p99_limit_ms']:g} ms"
    lines = [title, table(rows, numeric=range(7)), *report["notes"]]
    if report["written"]:
        lines.append(f"set in {file}; `amdinfer load {report['model']}` applies it to a running server:")
    elif report["config"]:
        lines.append(f"set this in {file}, or run again with --write:")
    elif report["best"]:
        lines.append("the present config is the best; nothing to change")
    return "\n".join([*lines, *(f"  {line}" for line in report["config"].splitlines())])
