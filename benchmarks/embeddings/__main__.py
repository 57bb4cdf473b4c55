"""python -m benchmarks.embeddings: each caller sends one sentence at a time, and waits for its vector."""

from __future__ import annotations

import argparse
import base64
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from amdinfer_client import HttpClient
from amdinfer_worker.loading.cores import usable_cores
from benchmarks.embeddings.sentences import CALLERS, MODEL, sentences
from benchmarks.harness import Report
from benchmarks.peers.environments import REQUIREMENTS
from benchmarks.peers.processes import Tree
from tests.support.hugging_face import LIBRARIES, python_with, run_amdinfer
from tests.support.triton import CHECKOUT, RunningServer, free_port, wait_until

Embed = Callable[[str], np.ndarray]
_OURS, _PEER = "amdinfer-triton", "sentence-transformers behind LitServe"
_AS_THEY_COME, _ALL_AT_ONCE = (
    f"sentence-transformers in-process, {n}" for n in ("32 at a time", "all at once")
)
_ONE_FOR_EACH_CORE = """
instance_group { count: %d }
parameters { key: "threads" value { string_value: "%d" } }
"""


class Rival(NamedTuple):
    connect: Callable[[], Embed]
    pid: int | None = None
    """Of a server that is held still between its turns: an idle LitServe polls, on a fifth of a core."""

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self.pid), *psutil.Process(self.pid).children(True)] if self.pid else []

    def hold(self) -> None:
        for process in self.processes():
            process.suspend()

    @contextmanager
    def turn(self) -> Iterator[None]:
        for process in self.processes():
            process.resume()
        yield
        self.hold()


def by_client(address: str, model: str) -> Embed:
    client = HttpClient(address)
    return lambda text: client.infer(model, {"text": [text]})["embedding"][0].copy()


def _post(connection: http.client.HTTPConnection, path: str, body: bytes, kind: str) -> bytes:
    connection.request("POST", path, body, {"Content-Type": kind})
    response = connection.getresponse()
    if response.status != 200:
        raise http.client.HTTPException(response.read())
    return response.read()


def by_openai_route(address: str, model: str) -> Embed:
    connection = http.client.HTTPConnection(address)

    def embed(text: str) -> np.ndarray:
        body = json.dumps({"model": model, "input": text, "encoding_format": "base64"}).encode()
        reply = json.loads(_post(connection, "/v1/embeddings", body, "application/json"))
        return np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), np.float32)

    return embed


def by_litserve(address: str) -> Embed:
    connection = http.client.HTTPConnection(address)
    return lambda text: np.frombuffer(
        _post(connection, "/embed", text.encode(), "application/octet-stream"), np.float32
    )


def one_round(connect: Callable[[], Embed], texts: list[str]) -> tuple[float, np.ndarray]:
    """Sentences a second, and the vectors."""
    vectors, waiting = np.zeros((len(texts), 384), np.float32), iter(enumerate(texts))

    def caller(embed: Embed) -> None:
        for row, text in waiting:
            vectors[row] = embed(text)

    callers = [connect() for _ in range(CALLERS)]
    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(lambda embed: embed(texts[0]), callers))
        start = time.perf_counter()
        list(pool.map(caller, callers))
        return len(texts) / (time.perf_counter() - start), vectors


def answers(connect: Callable[[], Embed]) -> bool:
    with suppress(OSError, http.client.HTTPException):
        return connect()("Ready?").size > 0
    time.sleep(0.5)
    return False


def start_peer(stack: ExitStack, *words: object, **options: object) -> subprocess.Popen[bytes]:
    python = python_with(*LIBRARIES, *REQUIREMENTS["litserve"], "httptools", "uvloop")
    command = [python, "-m", "benchmarks.embeddings.peer", *map(str, words)]
    environment = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    process = stack.enter_context(subprocess.Popen(command, cwd=CHECKOUT, env=environment, **options))
    stack.callback(Tree(process.pid).kill)
    return process


def start_rivals(stack: ExitStack, folder: Path) -> dict[str, Rival]:
    """Each side runs as one process, and as one for each core."""
    several = min(usable_cores(), 4)
    models = {"default config": "usual", f"{several} instances": "several"}
    for model in models.values():
        if (added := run_amdinfer("add", MODEL, "-n", model, "-r", folder)).returncode:
            sys.exit(added.stderr)
    with (folder / "several/config.pbtxt").open("a") as config:
        config.write(_ONE_FOR_EACH_CORE % (several, usable_cores() // several))
    server = stack.enter_context(RunningServer(folder, "--gateway=true"))
    rivals = {
        f"{_OURS}, {route}, {setting}": Rival(partial(connect, server.http, model))
        for route, connect in (("client.infer", by_client), ("/v1/embeddings", by_openai_route))
        for setting, model in models.items()
    }
    for workers, part in dict.fromkeys([(1, 8), (several, 2), (several, 4), (several, 8)]):
        peer = start_peer(stack, "litserve", port := free_port(), workers, part, stdout=subprocess.DEVNULL)
        connect = partial(by_litserve, f"127.0.0.1:{port}")
        rivals[f"{_PEER}, {workers} x batch_size {part}"] = Rival(connect, peer.pid)
    for name, rival in rivals.items():
        wait_until(partial(answers, rival.connect), 600, name)
    return rivals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of 512 sentences, for each rival in turn")
    rounds, texts = parser.parse_args().rounds, sentences()
    rates: dict[str, list[float]] = {}
    cosines: dict[str, float] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        library = start_peer(stack, "in-process", folder / "reference.npy", **pipes)
        assert library.stdin and library.stdout
        rivals = start_rivals(stack, folder / "models")
        library.stdout.readline()
        reference = np.load(folder / "reference.npy")
        for rival in rivals.values():
            one_round(rival.connect, texts[: 2 * CALLERS])  # Until all its workers have warmed up.
            rival.hold()
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr, flush=True)
            for name, rival in rivals.items():
                with rival.turn():
                    rate, vectors = one_round(rival.connect, texts)
                rates.setdefault(name, []).append(rate)
                print(f"  {name}: {rate:.0f}/s", file=sys.stderr, flush=True)
                cosine = (vectors * reference).sum(1) / np.linalg.norm(vectors, axis=1)
                cosines[name] = min(cosines.get(name, 1), float(np.nan_to_num(cosine).min()))
            library.stdin.write(b"\n")
            for name, figure in zip(
                (_AS_THEY_COME, _ALL_AT_ONCE), library.stdout.readline().split(), strict=True
            ):
                rates.setdefault(name, []).append(float(figure))
    words = [len(text.split()) for text in texts]
    report = Report(f"MiniLM, {CALLERS} callers, sentences of {min(words)} to {max(words)} words")
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        cosine_text = f"   least cosine {cosines[name]:.7f}" if name in cosines else ""
        report.row(name, f"{medians[name]:7.0f}/s ({min(each):.0f} to {max(each):.0f}){cosine_text}")
    best_peer = max(rate for name, rate in medians.items() if name.startswith(_PEER))
    for name in (name for name in rivals if name.startswith(_OURS)):
        report.target(f"{name}, times the best served peer", medians[name] / best_peer, at_least=1.5)
        report.target(f"{name}, least cosine", cosines[name], at_least=0.9999)
    report.print()
    return int(report.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
