"""Four cameras at twice the load that the model can carry: how old is a result when it comes?"""

from __future__ import annotations

import multiprocessing
import os
import queue
import threading
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from amdinfer_client import InferenceStage, Item
from benchmarks.harness import Report
from benchmarks.pipelines.loads import CAMERA_SHAPE, CAMERAS, MODEL_SECONDS, captures, describe_ages
from benchmarks.plain_triton import PlainTriton
from tests.support.observe import status_bytes

LENGTH = int(np.prod(CAMERA_SHAPE)) // 4
MODEL = f"""
import time
from amdinfer_worker import Tensor, Worker, triton_model

class Slow(Worker):
    inputs, outputs = (Tensor("x", "float32", [-1]),), (Tensor("y", "float32", [1]),)

    def run(self, inputs, out):
        time.sleep({MODEL_SECONDS})
        return {{"y": inputs["x"][-1:]}}

TritonPythonModel = triton_model(Slow)
"""


def add_model(repository: Path) -> None:
    (repository / "slow/1").mkdir(parents=True)
    (repository / "slow/1/model.py").write_text(MODEL)
    (repository / "slow/config.pbtxt").write_text('backend: "python"\ninstance_group [{kind: KIND_CPU}]')


def run(report: Report, server: Any, repository: Path, options: Namespace) -> None:
    ages, shares, dropped, memory = staged(server, options.camera_seconds)
    late = sum(age > 3 * MODEL_SECONDS for age in ages)
    report.row("cameras: InferenceStage", f"{describe_ages(ages)}, {late} over 3 runs; {dropped} dropped")
    report.row("cameras: InferenceStage, results of each camera", str(sorted(shares.values())))
    tenths = [max(tenth) / 1e6 for tenth in np.array_split(memory, min(len(memory), 10))]
    report.row("cameras: InferenceStage, peak MB in each tenth", " ".join(f"{peak:.1f}" for peak in tenths))
    if not options.alone:
        report.row("cameras: Morpheus-style loop", describe_ages(morpheus_style(server, options.seconds)))
        report.row("cameras: multiprocessing, dropping when full", describe_ages(by_hand(options.seconds)))
    report.target("cameras: the oldest result, in model runs", max(ages) / MODEL_SECONDS, at_most=3)
    report.target(
        f"cameras: MB of growth in {options.camera_seconds:g} s", max(tenths) - tenths[0], at_most=8
    )


def staged(server: Any, seconds: float) -> tuple[list[float], Counter[int], int, list[int]]:
    """The memory of this process and the worker is sampled while the stream runs: its end frees a leak."""

    def camera(number: int) -> Iterator[Item]:
        for due in captures(number, seconds):
            slot = stage.borrow({"x": (LENGTH,)})
            slot["x"][:] = number
            yield Item(slot, due, source=number)

    def memory() -> int:
        return sum(status_bytes(pid, field) for pid in pids for field in ("RssAnon", "RssShmem"))

    pids, ages, shares, samples = [os.getpid(), *server.worker_pids("slow")], [], Counter(), []
    with InferenceStage(server.http, "slow", overload="latest", max_age=1.2 * MODEL_SECONDS) as stage:
        list(stage.map([stage.borrow({"x": (LENGTH,)})]))
        for result in stage.map(*map(camera, range(CAMERAS))):
            ages.append(time.monotonic() - result.context)
            assert result["y"] == result.source
            shares[result.source] += 1
            if len(ages) % 25 == 1:
                samples.append(memory())
    return ages, shares, stage.stats().dropped, samples


def morpheus_style(server: Any, seconds: float) -> list[float]:
    """A pool of regions, which holds a camera back when it is empty."""
    ages: list[float] = []
    with PlainTriton(server, "grpc") as plain:
        pool: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(CAMERAS):
            pool.put(plain.shared_tensors(LENGTH, 1))

        def finished(due: float, slot: Any, result: object, error: object) -> None:
            ages.append(time.monotonic() - due)
            pool.put(slot)

        def camera(number: int) -> None:
            for due in captures(number, seconds):
                inputs, outputs, source, _ = slot = pool.get()
                source[:] = number
                plain.client.async_infer("slow", inputs, partial(finished, due, slot), outputs=outputs)

        _run_cameras(camera)
        for _ in range(CAMERAS):
            pool.get()
    return ages


def by_hand(seconds: float) -> list[float]:
    context = multiprocessing.get_context("spawn")
    frames, answers = context.Queue(1), context.SimpleQueue()
    model = context.Process(target=_model, args=(frames, answers), daemon=True)
    model.start()
    answers.get()

    def camera(number: int) -> None:
        for due in captures(number, seconds):
            with suppress(queue.Full):
                frames.put_nowait((np.full(LENGTH, number, np.float32), due))

    _run_cameras(camera)
    frames.put(None)
    ages = answers.get()
    model.join()
    return ages


def _model(frames: Any, answers: Any) -> None:
    answers.put("ready")
    ages = []
    for _, due in iter(frames.get, None):
        time.sleep(MODEL_SECONDS)
        ages.append(time.monotonic() - due)
    answers.put(ages)


def _run_cameras(camera: Callable[[int], None]) -> None:
    threads = [threading.Thread(target=camera, args=(number,)) for number in range(CAMERAS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
