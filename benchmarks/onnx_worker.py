"""ResNet-50 and MiniLM as bare ONNX files, with no config, beside onnxruntime in-process."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import amdinfer
import shm
from benchmarks.harness import Report, interleave
from tests.support.models import add_model, minilm_onnx, resnet50_onnx
from tests.support.triton import RunningServer

CALLERS = 32
TRANSPORTS = ("lane", "reference")
Inputs = dict[str, np.ndarray]


def one_image() -> Inputs:
    pixels = shm.empty((1, 3, 224, 224), np.float32)
    pixels[...] = np.random.default_rng(0).standard_normal(pixels.shape)
    return {"pixel_values": pixels}


def one_sentence() -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 20_000, (1, 16))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def in_a_crowd(pool: ThreadPoolExecutor, call: Callable[[], object], each: int) -> None:
    def caller(_: int) -> None:
        for _ in range(each):
            call()

    list(pool.map(caller, range(CALLERS)))


def compare(
    report: Report, client: amdinfer.Client, model: str, path: Path, inputs: Inputs, each: int
) -> None:
    # The second session shows how far two equal things differ on this machine.
    rivals: dict[str, Callable[[], object]] = {
        name: partial(
            onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run, None, inputs
        )
        for name in ("in-process", "in-process, again")
    }
    rivals |= {name: partial(client.infer, model, inputs, transport=name) for name in TRANSPORTS}

    alone = {name: timing.median for name, timing in interleave(rivals, seconds=10, rounds=100).items()}
    with ThreadPoolExecutor(CALLERS) as pool:
        crowds = {name: partial(in_a_crowd, pool, call, each) for name, call in rivals.items()}
        timings = interleave(crowds, seconds=20, rounds=12)
    crowded = {name: timing.median / (CALLERS * each) for name, timing in timings.items()}

    for callers, seconds in (("1 caller", alone), (f"{CALLERS} callers", crowded)):
        for name in rivals:
            report.row(f"{model}, {callers}: {name}", f"{1 / seconds[name]:10.1f}/s")
        share = seconds["in-process"] / seconds["lane"]
        report.target(f"{model}, {callers}, lane: share of in-process", share, at_least=0.97)


def main() -> None:
    report = Report("The ONNX Runtime worker")
    models = [("resnet50", resnet50_onnx(), one_image(), 1), ("minilm", minilm_onnx(), one_sentence(), 8)]
    with tempfile.TemporaryDirectory() as repository:
        for model, path, _, _ in models:
            add_model(repository, model, path)
        with RunningServer(repository) as server, amdinfer.HttpClient(server.http) as client:
            for model in models:
                compare(report, client, *model)
    report.print()


if __name__ == "__main__":
    main()
