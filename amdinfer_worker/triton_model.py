"""Turns a worker class into the class that Triton's Python backend looks for."""

from __future__ import annotations

from typing import Any

from amdinfer_worker.worker import BaseWorker


def triton_model(worker_class: type[BaseWorker]) -> type:
    """End a `model.py` with `TritonPythonModel = triton_model(MyWorker)`."""

    # The adapter imports a module that exists only inside Triton, so it loads when Triton calls.
    class TritonPythonModel:
        worker = worker_class

        @staticmethod
        def auto_complete_config(config: Any) -> Any:
            from amdinfer_worker.adapter import complete_config

            return complete_config(worker_class, config)

        def initialize(self, args: dict[str, str]) -> None:
            from amdinfer_worker.adapter import start_instance

            self._instance = start_instance(worker_class, args)

        def execute(self, requests: list[Any]) -> list[Any] | None:
            return self._instance.execute(requests)

        def finalize(self) -> None:
            self._instance.close()

    return TritonPythonModel
