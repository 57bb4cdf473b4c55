"""The process in which `amdinfer add` imports a user's model.py, as Triton would."""

from __future__ import annotations

import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from amdinfer_worker import WorkerError
from amdinfer_worker.config import contract_from, settings_from
from amdinfer_worker.worker import BaseWorker
from shm.tensors.contract import Contract

_TRITON_ONLY = "triton_python_backend_utils"


def _contract(config: dict[str, Any], folder: Path, opening: bool) -> Contract:
    settings = settings_from(config, folder)
    as_listed = Contract(settings.inputs, settings.outputs, settings.max_batch_size)
    sys.path[0] = str(folder)  # In place of the current folder, which the server will not have.
    try:
        module = importlib.import_module("model")
    except ModuleNotFoundError as error:
        if error.name != _TRITON_ONLY:
            raise
        return _plain(as_listed, folder)
    if not hasattr(module, "TritonPythonModel"):
        classes = (value for value in vars(module).values() if isinstance(value, type))
        own = [
            each.__name__ for each in classes if issubclass(each, BaseWorker) and each.__module__ == "model"
        ]
        raise WorkerError(
            f"Triton would find no model in it; end it with "
            f"`TritonPythonModel = amdinfer_worker.triton_model({own[-1] if own else 'YourWorker'})`"
        )
    if (worker := getattr(module.TritonPythonModel, "worker", None)) is None:
        return _plain(as_listed, folder)
    contract = contract_from(worker.declare(settings), settings)
    if opening:
        worker(settings).close()
    return contract


def _plain(as_listed: Contract, folder: Path) -> Contract:
    """An ordinary Python model can run only inside Triton."""
    if not (as_listed.outputs or b"auto_complete_config" in (folder / "model.py").read_bytes()):
        raise WorkerError(
            "this plain Python model needs a config.pbtxt that lists its tensors; "
            "put that in the model's folder in the repository, and add the file again"
        )
    return as_listed


def _explained(error: BaseException, folder: Path) -> str:
    if isinstance(error, WorkerError):
        return str(error)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_relative_to(folder)
    ]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    text = "the worker failed to load:\n" + "".join(lines).replace(f"{folder}/", "").rstrip()
    if isinstance(error, ModuleNotFoundError | FileNotFoundError):
        text += "\nIf that is a file of your own, add the folder that holds both"
    return text


def main() -> None:
    job = json.load(sys.stdin)
    folder = Path(job["folder"])
    try:
        outcome: dict[str, Any] = {"contract": _contract(job["config"], folder, job["opening"]).to_json()}
    except BaseException as error:
        outcome = {"error": _explained(error, folder)}
    Path(job["report"]).write_text(json.dumps(outcome))
    os._exit(0)  # Whatever threads the worker has left running.


if __name__ == "__main__":
    main()
