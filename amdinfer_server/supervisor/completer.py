"""One process that completes the configs of many small ONNX models as Triton starts.

Triton gives each model a process for that, which would spend nearly all its time on the same imports.
`stub_site` asks here, and does the work itself if it gets no answer.
"""

from __future__ import annotations

import contextlib
import json
import runpy
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from amdinfer_server.repository.configs import parse_triton
from amdinfer_server.supervisor.completed import has_namesake_instance
from amdinfer_server.supervisor.table import Endpoint
from amdinfer_server.triton.backends import PREFIX, source_folder
from amdinfer_worker import config
from amdinfer_worker.loading.files import model_file

# A larger model's trial run outweighs the imports, and would hold up the others.
_SMALL_BYTES = 16 << 20
_MANY_MODELS = 3
_PROGRAM = f"import sys; del sys.path[0]; from {__name__} import main; main()"


def is_wanted(view: Path, endpoints: list[Endpoint]) -> bool:
    return len(list(view.glob("*/[0-9]*/*.onnx"))) >= _MANY_MODELS and not any(
        has_namesake_instance(each.name, [g.name for g in parse_triton(each.recipe.text).instance_group])
        for each in endpoints
    )


@contextlib.contextmanager
def running(path: Path, environment: dict[str, str]) -> Iterator[None]:
    """It answers on the socket `path` until the block or this process ends."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(socket.SOMAXCONN)
        child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=environment,
            start_new_session=True,
        )
    with child:
        try:
            yield
        finally:
            child.kill()
            path.unlink()


def main() -> None:
    threading.Thread(target=_serve, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True).start()
    sys.stdin.read()


def _serve(listener: socket.socket) -> None:
    with listener:
        from amdinfer_worker.onnx_serving.trial import size_with_weights  # The supervisor has no use for it.

        worker = runpy.run_path(str(source_folder() / f"{PREFIX}onnxruntime/model.py"))["OnnxWorker"]
        while True:
            # After a failure the stub meets it again, and reports it as usual.
            with listener.accept()[0] as stub, contextlib.suppress(Exception), stub.makefile() as request:
                folder, fields = json.load(request)
                settings = config.settings_from(fields, Path(folder))
                is_small = size_with_weights(model_file(settings, ".onnx")) <= _SMALL_BYTES
                if is_small and "EXECUTION_ENV_PATH" not in settings.parameters:
                    config.complete(fields, worker, Path(folder))
                    stub.sendall(json.dumps(fields).encode())
