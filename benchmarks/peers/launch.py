"""Starts each kind of server on loopback, with its best settings."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from amdinfer_server.triton import embedded
from amdinfer_server.triton.installation import find_triton
from amdinfer_server.triton.runtime import build_backend_folder
from benchmarks.peers.confinement import Confinement
from benchmarks.peers.environments import REQUIREMENTS, PeerError, environment
from benchmarks.peers.processes import Tree
from benchmarks.peers.servers.model import HOST, MAX_BYTES, NAME, PLAN_VARIABLE, TIMEOUT_SECONDS, Plan, Tensor
from shm.tensors.dtypes import TRITON_NAMES
from tests.support.models import add_model
from tests.support.triton import CHECKOUT, free_port

NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}
_SERVERS = "benchmarks.peers.servers"
_START_SECONDS = 180
# Ends the server's process group when our pipe to it closes, even if we are killed.
_GUARD = ("/bin/sh", "-c", 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" 3<&- </dev/null', "sh")

Command = Sequence[str | Path]


class Server:
    """Starting once it is made. It has a private folder, for its temporary files too."""

    def __init__(self, kind: str, plan: Plan, confinement: Confinement | None = None) -> None:
        prefix = environment(kind) if kind in REQUIREMENTS else Path(sys.prefix)
        prepare, self._health_path = _KINDS[kind]
        self._port = plan.http_port
        # Our supervisor is still at work for a moment after Triton has answered.
        self._last_words = "tritonserver: ready" if kind in ("amdinfer", "direct") else ""
        self._last_words += "" if self._health_path else "listening"
        self._folder = tempfile.TemporaryDirectory(prefix="peer-", ignore_cleanup_errors=True)
        folder = Path(self._folder.name)
        (folder / "plan.json").write_text(json.dumps(plan))
        variables = {
            **os.environ,
            **NO_TELEMETRY,
            **(confinement.variables if confinement else {}),
            PLAN_VARIABLE: str(folder / "plan.json"),
            "PATH": os.pathsep.join([str(prefix / "bin"), *os.get_exec_path()]),
            "PYTHONPATH": str(CHECKOUT),
            "PYTRITON_HOME": str(folder),
            "TMPDIR": str(folder),
        }
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Every server runs as installed, with bytecode.
        command = prepare(plan, prefix, folder, variables)
        self._log = folder / "log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*_GUARD, *command],
                cwd=folder,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=confinement and partial(confinement.enter, plan.http_port),
            )
        self.tree = Tree(self._process.pid)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise PeerError(f"the server did not start; its log ends: {self.log_tail()}")
            time.sleep(0.05)
        self.tree.refresh()

    def log_tail(self) -> str:
        """Without the tables and progress notes that Triton prints."""
        lines = self._log.read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith(("|", "+-", "I")))[-1500:]

    def close(self) -> None:
        self.tree.kill()
        self._process.communicate()
        self._folder.cleanup()

    def _is_ready(self) -> bool:
        if self._last_words not in self._log.read_text(errors="replace"):
            return False
        if not self._health_path:
            return True
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=5)) as connection:
            try:
                connection.request("GET", self._health_path)
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False


def _ours(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    parameters = {"threads": plan.threads, "batching": "false"}
    if plan.batch > 1:
        parameters = {"threads": plan.threads, "batch_size": plan.batch}
    config = [
        'backend: "amdinfer_onnxruntime"',
        _instances(plan),
        *(
            f'parameters {{key: "{key}" value {{string_value: "{value}"}}}}'
            for key, value in parameters.items()
        ),
    ]
    (add_model(folder / "models", NAME, plan.path) / "config.pbtxt").write_text("\n".join(config))
    return [
        *(sys.executable, "-m", "amdinfer_server.cli.tritonserver"),
        "--gateway=true",
        "--triton=embedded",  # The same binary as the peers'.
        f"--allow-dir={Path(plan.path).resolve().parent}",
        f"--metrics-port={free_port()}",
        "--allow-gpu-metrics=false",
        *_triton_flags(plan, folder),
    ]


def _direct(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    return [*_ours(plan, prefix, folder, variables), "--gateway=false"]


def _tcp_echo(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    return [sys.executable, "-m", f"{_SERVERS}.tcp_echo", str(plan.http_port)]


def _triton(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    def tensor(kind: str, each: Tensor) -> str:
        dims, dtype = list(each.shape[plan.batch > 1 :]), TRITON_NAMES[np.dtype(each.dtype)]
        return f'{kind} [{{name: "{each.name}" data_type: TYPE_{dtype} dims: {dims}}}]'

    config = [
        'backend: "python"',
        _instances(plan),
        f"max_batch_size: {plan.batch} dynamic_batching {{}}" if plan.batch > 1 else "",
        *(tensor("input", each) for each in plan.inputs),
        tensor("output", plan.output),
    ]
    model = folder / "models" / NAME
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text("\n".join(config))
    # This stub ignores PYTHONPATH, but imports from the model's folder.
    (model / "1/benchmarks").symlink_to(CHECKOUT / "benchmarks")
    (model / "1/model.py").write_text(f"from {_SERVERS}.on_triton import TritonPythonModel\n")
    triton = find_triton(str(next(prefix.glob("lib/python*/site-packages"))))
    # The wheel's Python backend does not run as it lies: it needs the stub and library of this Python.
    backends = build_backend_folder(triton, folder)
    variables["LD_LIBRARY_PATH"] = str(folder / embedded.LIBRARIES)
    return [
        triton.binary,
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-growth-byte-size={16 << 20}",
        "--disable-auto-complete-config",
        "--allow-metrics=false",
        *_triton_flags(plan, folder),
    ]


def _instances(plan: Plan) -> str:
    return f"instance_group [{{kind: KIND_CPU count: {plan.workers}}}]"


def _triton_flags(plan: Plan, folder: Path) -> list[str]:
    return [
        f"--model-repository={folder / 'models'}",
        *(f"--http-address={HOST}", f"--http-port={plan.http_port}"),
        *(f"--grpc-address={HOST}", f"--grpc-port={plan.grpc_port}"),
    ]


def _module(name: str, plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    return [prefix / "bin/python", "-m", f"{_SERVERS}.{name}"]


def _pytriton(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    # Its stub would otherwise load the system's libpython, whichever Python the environment is of.
    variables["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    return [prefix / "bin/python", "-m", f"{_SERVERS}.on_pytriton"]


def _mlserver(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    settings = {
        "host": HOST,
        "http_port": plan.http_port,
        "grpc_port": plan.grpc_port,
        "debug": False,
        "parallel_workers": 0,
        "metrics_endpoint": None,
        "gzip_enabled": False,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    model = {"name": NAME, "implementation": f"{_SERVERS}.on_mlserver.Inference"}
    (folder / "model-settings.json").write_text(json.dumps(model))
    return [prefix / "bin/mlserver", "start", folder]


def _mosec(plan: Plan, prefix: Path, folder: Path, variables: dict[str, str]) -> Command:
    return [
        *(prefix / "bin/python", "-m", f"{_SERVERS}.on_mosec"),
        *(f"--address={HOST}", f"--port={plan.http_port}", "--log-level=error"),
        *(f"--timeout={TIMEOUT_SECONDS * 1000}", f"--max-request-size={MAX_BYTES}"),
    ]


_V2_READY = f"/v2/models/{NAME}/ready"
_KINDS: dict[str, tuple[Callable[[Plan, Path, Path, dict[str, str]], Command], str]] = {
    "amdinfer": (_ours, _V2_READY),
    "direct": (_direct, _V2_READY),
    "tcp-echo": (_tcp_echo, "/"),
    "triton": (_triton, _V2_READY),
    "pytriton": (_pytriton, _V2_READY),
    "mlserver": (_mlserver, _V2_READY),
    "litserve": (partial(_module, "on_litserve"), "/health"),
    "ping-pong": (partial(_module, "ping_pong"), ""),
    "iceoryx2": (partial(_module, "on_iceoryx2"), ""),
    "mosec": (_mosec, "/"),
}
