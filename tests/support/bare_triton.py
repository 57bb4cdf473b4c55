"""The real Triton with our workers installed in it, and no supervisor."""

import contextlib
import os
import signal
import subprocess
from types import SimpleNamespace

from amdinfer_client import HttpClient
from amdinfer_server.triton.installation import find_triton
from amdinfer_server.triton.runtime import build_backend_folder, python_environment
from tests.support.triton import free_port, wait_until


@contextlib.contextmanager
def bare_triton(repository, workspace, *flags, prepare=lambda backends: None):
    triton, port = find_triton(os.environ.get("AMDINFER_TRITON") or None), free_port()
    backends = build_backend_folder(triton, workspace, None)
    prepare(backends)
    command = [triton.binary, f"--model-repository={repository}", f"--backend-directory={backends}", *flags]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=0", "--allow-metrics=0"]
    command += ["--exit-timeout-secs=5"]
    environment = os.environ | python_environment()
    log = workspace / "log"
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        with HttpClient(f"127.0.0.1:{port}") as client:
            wait_until(lambda: process.poll() is not None or client.serverLive(), 300)
        assert process.poll() is None, log.read_text()
        yield SimpleNamespace(http=f"127.0.0.1:{port}", log=log.read_text)
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)
