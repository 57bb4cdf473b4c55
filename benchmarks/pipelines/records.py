"""Single small records through an ONNX model, each joined back to its record."""

from __future__ import annotations

import multiprocessing
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from amdinfer_client import InferenceStage, Item
from benchmarks.harness import Report
from benchmarks.pipelines.loads import BATCH, FEATURES, IN_FLIGHT, WEIGHTS, describe_records, records
from benchmarks.plain_triton import PlainTriton
from tests.support.onnx_models import write_onnx

GRAPH = f"""(float[n, 8] x) => (float[n] y) <float[8] w = {{{", ".join(map(str, WEIGHTS))}}}>
{{ z = MatMul(x, w) y = Sigmoid(z) }}"""
PACE = 100_000
now = time.monotonic


def add_model(repository: Path) -> None:
    write_onnx(repository / "score/1", GRAPH)


def run(report: Report, server: Any, repository: Path, options: Namespace) -> None:
    stage = InferenceStage(server.http, "score", batch_size=BATCH, max_delay=0.002, max_in_flight=IN_FLIGHT)
    scores = [result["y"] for result in stage.map({"x": row} for row in FEATURES)]
    assert np.allclose(scores, 1 / (1 + np.exp(-FEATURES @ WEIGHTS)), atol=1e-5)
    with stage, PlainTriton(server, "http") as http, PlainTriton(server, "grpc") as grpc:
        rivals: dict[str, Callable[[float], tuple[list[float], float]]] = {
            "InferenceStage": partial(_timed, partial(staged, stage, None)),
            f"InferenceStage, offered {PACE:,} a second": partial(_timed, partial(staged, stage, PACE)),
            "InferenceStage.submit": partial(_timed, partial(submitted, stage)),
            "tritonclient, one call at a time": partial(_timed, partial(one_by_one, http)),
            "Morpheus-style loop, one record a request": partial(_timed, partial(morpheus_style, grpc)),
            "multiprocessing, batched by hand": partial(by_hand, repository / "score/1/model.onnx"),
        }
        rates, tails = [], []
        for name, rival in rivals.items():
            latencies, seconds = rival(options.seconds)
            report.row(f"records: {name}", describe_records(latencies, seconds))
            rates.append(len(latencies) / seconds)
            tails.append(float(np.percentile(latencies, 99)) * 1e3)
    report.target("records: thousands a second", rates[0] / 1e3, at_least=PACE / 1e3)
    report.target("records: p99 in ms, flat out", tails[0], at_most=10)
    report.target(f"records: p99 in ms, offered {PACE:,} a second", tails[1], at_most=10)
    report.target("records: stage / the faster tritonclient loop", rates[0] / max(rates[3:5]), at_least=20)


def _timed(rival: Callable[[float], list[float]], seconds: float) -> tuple[list[float], float]:
    rival(0.1)
    start = now()
    return rival(seconds), now() - start


def staged(stage: InferenceStage, pace: float | None, seconds: float) -> list[float]:
    items = (Item({"x": row}, due) for row, due in records(seconds, pace))
    return [now() - result.context for result in stage.map(items)]


def submitted(stage: InferenceStage, seconds: float) -> list[float]:
    latencies: list[float] = []
    for row, due in records(seconds):
        future = stage.submit(Item({"x": row}, due))
        future.add_done_callback(lambda done: latencies.append(now() - done.result().context))
    future.result()
    return latencies


def one_by_one(plain: PlainTriton, seconds: float) -> list[float]:
    latencies = []
    for row, _ in records(seconds):
        start = now()
        plain.on_the_wire("score", row[None])()
        latencies.append(now() - start)
    return latencies


def morpheus_style(plain: PlainTriton, seconds: float) -> list[float]:
    latencies: list[float] = []
    room = threading.Semaphore(8)

    def finished(start: float, result: Any, error: object) -> None:
        room.release()
        result.as_numpy("y")
        latencies.append(now() - start)

    for row, _ in records(seconds):
        room.acquire()
        tensor = plain.module.InferInput("x", [1, 8], "FP32").set_data_from_numpy(row[None])
        plain.client.async_infer("score", [tensor], partial(finished, now()))
    for _ in range(8):
        room.acquire()
    return latencies


def by_hand(model: Path, seconds: float) -> tuple[list[float], float]:
    """It has no delay, so it would hold a quiet stream's last records back, and one bad record ends it."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_score, args=(model, far), daemon=True)
    process.start()
    near.recv()
    latencies, sent, source, start = [], [], records(seconds), now()
    while (batch := list(islice(source, BATCH))) or sent:
        if batch:
            near.send(np.array([row for row, _ in batch]))
            sent.append(batch)
        if len(sent) == IN_FLIGHT or not batch:
            latencies += [now() - due for (_, due), _ in zip(sent.pop(0), near.recv(), strict=True)]
    seconds = now() - start
    near.send(None)
    process.join()
    return latencies, seconds


def _score(model: Path, pipe: Any) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    pipe.send("ready")
    while (rows := pipe.recv()) is not None:
        pipe.send(session.run(None, {"x": rows})[0])
