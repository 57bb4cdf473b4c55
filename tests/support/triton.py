"""Runs our `tritonserver` command, and so the real Triton, for tests and benchmarks."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
_claims = []


def free_port():
    """A loopback port outside the range that the kernel hands out, claimed against other test runs."""
    for offset in range(10_000):
        port = 20_000 + (os.getpid() * 37 + len(_claims) + offset) % 10_000
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0amdinfer-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > 100:
            _claims[-101].close()
        return port
    raise RuntimeError("no free port")


def wait_until(condition, timeout=30, what="the condition"):
    """Return the first true value of `condition()`."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"waited {timeout} s for {what}"
        time.sleep(min(max(waited / 50, 0.02), 0.1))  # A long wait leaves the CPU to what it waits for.
    return value


class StartError(RuntimeError):
    """The server ended before it was ready. The text is its log."""


class RunningServer:
    """A server on free loopback ports, ready once it is made. Leaving a `with` block stops it at once.

    `flags` come last, so they may replace the ports. `env` is added to this process's environment.
    """

    def __init__(self, repository, *flags, python=None, env=None, cwd=None, timeout=300):
        ports = {name: str(free_port()) for name in ("http", "grpc", "metrics")}
        for flag in map(str, flags):
            name, _, port = flag.removeprefix("--").partition("-port=")
            if name in ports:
                ports[name] = port
        self.http, self.grpc, self.metrics = (f"127.0.0.1:{port}" for port in ports.values())
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - read after the server stops
        environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        imports = [environment.get("PYTHONPATH"), str(CHECKOUT)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, imports))
        self.process = subprocess.Popen(
            [
                *(str(python or sys.executable), "-m", "amdinfer_server.cli.tritonserver"),
                f"--model-repository={repository}",
                *(f"--{name}-port={port}" for name, port in ports.items()),
                *map(str, flags),
            ],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=cwd,
        )
        self.pid = self.process.pid
        try:
            wait_until(self._is_ready, timeout, "the server to start")
        except BaseException:
            self.stop(drain=False)
            raise

    def _is_ready(self):
        if self.process.poll() is not None:
            raise StartError(f"the server exited with status {self.process.returncode}:\n{self.log()}")
        return "tritonserver: ready" in self.log()

    def log(self):
        """All that the supervisor, Triton and the workers have printed."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    @property
    def triton_pid(self):
        """Changes when the supervisor restarts Triton."""
        return wait_until(lambda: self._descendants(lambda argv: argv[0].endswith("/tritonserver")))[0]

    def worker_pids(self, model):
        """The live processes that run the instances of `model`."""
        return self._descendants(
            lambda argv: argv[0].endswith("_stub") and f"/{model}/" in "".join(argv[1:2])
        )

    def _descendants(self, matches):
        found = []
        for process in psutil.Process(self.pid).children(recursive=True):
            try:
                if (argv := process.cmdline()) and matches(argv):
                    found.append(process.pid)
            except psutil.Error:
                continue
        return found

    def stop(self, drain=True):
        """Stop it and return its exit status. A drain lets requests finish and closes the workers."""
        self.process.send_signal(signal.SIGTERM)
        if not drain:
            self.process.send_signal(signal.SIGINT)  # A second signal skips the drain.
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(drain=False)
