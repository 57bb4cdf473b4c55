"""Starts a private server with ResNet-50, and classifies photos on it through shared memory."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shm
from amdinfer_client import NativeClient, Server
from amdinfer_server.demo.photos import preprocess
from amdinfer_server.demo.resnet_graph import INPUT, OUTPUT
from amdinfer_server.demo.weights import resnet50_labels, resnet50_onnx
from amdinfer_server.progress import step
from amdinfer_worker.media.imagenet import SIDE

MODEL = "resnet50"


@dataclass(frozen=True)
class Classification:
    ranking: list[tuple[str, float]]
    """Each label with its probability, best first."""
    transport: str
    seconds: float


class Classifier:
    def __init__(self, client: NativeClient, transport: str) -> None:
        self._client, self._transport = client, transport
        self._labels = resnet50_labels()
        self._pixels = shm.empty((1, 3, SIDE, SIDE), np.float32)
        # The first request connects and warms the model, which is no part of a photo's time.
        self._pixels[...] = 0
        client.infer(MODEL, {INPUT: self._pixels}, transport=transport)

    def classify(self, photo: Path) -> Classification:
        preprocess(photo, out=self._pixels[0])
        start = time.perf_counter()
        result = self._client.infer(MODEL, {INPUT: self._pixels}, transport=self._transport)
        seconds = time.perf_counter() - start
        logits = result[OUTPUT][0]
        weights = np.exp(logits - logits.max())
        probabilities = weights / weights.sum()
        ranking = [(self._labels[index], float(probabilities[index])) for index in np.argsort(-logits)]
        return Classification(ranking, result.transport, seconds)


@contextmanager
def running_classifier(transport: str) -> Iterator[Classifier]:
    """The server opens no port, and ends with the block."""
    with tempfile.TemporaryDirectory(prefix="amdinfer-demo-") as repository:
        version = Path(repository, MODEL, "1")
        version.mkdir(parents=True)
        (version / "model.onnx").symlink_to(resnet50_onnx())
        # Named, the backend is ours even on a Triton that has NVIDIA's, and gets one instance.
        version.with_name("config.pbtxt").write_text('backend: "amdinfer_onnxruntime"\n')
        with Server() as server, NativeClient(server) as client:
            with step("starting Triton"):
                server.setModelRepository(repository)
                client.serverLive()
            with step("loading ResNet-50"):
                client.modelLoad(MODEL)
                classifier = Classifier(client, transport)
            yield classifier
