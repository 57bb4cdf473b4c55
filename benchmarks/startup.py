"""How long a server takes to start, with Triton already fetched, and what its processes then hold."""

from __future__ import annotations

import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil

from amdinfer_client import HttpClient, Server
from amdinfer_client.admin import CONTROL_MODEL
from benchmarks.harness import Report
from benchmarks.peers.processes import Tree
from tests.support.bare_triton import bare_triton
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.triton import CHECKOUT, RunningServer, free_port

ROUNDS = 5
TOTAL = "Server: first answer"
MANY = 24
# The least that a Python model can do to serve an ONNX file, with the two instances that Triton gives one.
PLAIN_CONFIG = """
backend: "python" instance_group {kind: KIND_CPU count: 2}
input {name: "x" data_type: TYPE_FP32 dims: [-1, 4]} output {name: "y" data_type: TYPE_FP32 dims: [-1, 4]}
"""
PLAIN_FLAGS = "--model-load-thread-count=32", "--disable-auto-complete-config"
PLAIN_MODEL = """
class TritonPythonModel:
    def initialize(self, args):
        import onnxruntime

        self.session = onnxruntime.InferenceSession(args["model_repository"] + "/1/model.onnx")
"""


def own_server() -> dict[str, float]:
    """The steps of amdinfer's hello world."""
    port, start = free_port(), time.perf_counter()
    with Server() as server, HttpClient(f"127.0.0.1:{port}") as client:
        server.startHttp(port)
        listening = time.perf_counter()
        endpoint = client.workerLoad("echo")
        loaded = time.perf_counter()
        client.infer(endpoint, {"input": np.zeros(1, np.uint32)})
        answered = time.perf_counter()
    return {
        "Server: until the port is open": listening - start,
        "Server: workerLoad": loaded - listening,
        TOTAL: answered - start,
        "Server: drain and stop": time.perf_counter() - answered,
    }


def command(repository: Path) -> dict[str, float]:
    start = time.perf_counter()
    with RunningServer(repository) as server, HttpClient(server.http) as client:
        client.infer("echo", {"input": np.zeros(1, np.uint32)})
        answered = time.perf_counter()
        lines = re.findall(r"^I\d+ (\S+) .*\"(?:loading: echo|successfully loaded 'echo)", server.log(), re.M)
    began, ended = (datetime.strptime(line, "%H:%M:%S.%f") for line in lines)
    return {
        "tritonserver: first answer": answered - start,
        "tritonserver: of which Triton loading echo": (ended - began).total_seconds(),
    }


def onnx_models(folder: Path, count: int) -> list[Path]:
    return [write_onnx(folder / f"models/model{number}/1", DOUBLE).parent for number in range(count)]


def ours_ready(count: int, report: Report | None = None) -> float:
    """With a `report`, it adds a row for each process."""
    with tempfile.TemporaryDirectory() as folder:
        versions, start = onnx_models(Path(folder), count), time.perf_counter()
        with RunningServer(Path(folder, "models")) as server, HttpClient(server.http) as client:
            ready = time.perf_counter() - start
            for version in versions:
                assert client.infer(version.parent.name, {"x": np.ones((1, 4), np.float32)})["y"].sum() == 8
            if report:
                describe_processes(server, report)
    return ready


def describe_processes(server: RunningServer, report: Report) -> None:
    children = psutil.Process(server.pid).children()
    processes = {
        "supervisor": server.pid,
        "gateway": next(child.pid for child in children if "amdinfer-gateway" in child.cmdline()),
        "Triton": server.triton_pid,
        "control model": server.worker_pids(CONTROL_MODEL)[0],
        "each instance": server.worker_pids("model0")[0],
    }
    for name, pid in processes.items():
        alone = Tree(pid)
        figures = f"{alone.cpu_seconds():6.2f} s of CPU {alone.peak_bytes() / 1e6:6.1f} MB"
        report.row(f"1 ONNX model: {name}", figures)
    ended = psutil.Process(server.triton_pid).cpu_times()
    report.row("1 ONNX model: auto-complete", f"{ended.children_user + ended.children_system:6.2f} s of CPU")


def plain_ready(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for version in onnx_models(Path(folder), count):
            (version / "model.py").write_text(PLAIN_MODEL)
            version.with_name("config.pbtxt").write_text(PLAIN_CONFIG)
        start = time.perf_counter()
        with bare_triton(Path(folder, "models"), Path(folder), *PLAIN_FLAGS):
            return time.perf_counter() - start


def main() -> None:
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as repository:
        shutil.copytree(CHECKOUT / "model_repository/echo", Path(repository, "echo"))
        command(Path(repository))
        for _ in range(ROUNDS):
            for step, seconds in (own_server() | command(Path(repository))).items():
                samples[step].append(seconds)
    report = Report(f"Start-up, median of {ROUNDS}")
    for step, taken in samples.items():
        report.row(step, f"{statistics.median(taken):6.2f} s   best {min(taken):6.2f} s")
    report.target("seconds to a warm Server's first answer", statistics.median(samples[TOTAL]), at_most=3)
    one = statistics.median([ours_ready(1), ours_ready(1), ours_ready(1, report)])
    many = ours_ready(MANY)
    report.row(f"ready with 1 and {MANY} ONNX models", f"{one:6.2f} s, then {many:.2f} s")
    report.row(
        "the same, as plain Python models on Triton alone",
        f"{plain_ready(1):6.2f} s, then {plain_ready(MANY):.2f} s",
    )
    report.target(f"time to ready with {MANY} ONNX models, over that with one", many / one, at_most=3)
    report.print()


if __name__ == "__main__":
    main()
