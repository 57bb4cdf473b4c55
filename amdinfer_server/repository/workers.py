"""Which bundled worker a load means, by its name or by the stock model that it gives 0.4's `cplusplus`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository.names import check_name
from amdinfer_server.triton.backends import worker_names

CPLUSPLUS = "cplusplus"
WORKER_PARAMETER = "amdinfer_worker"
"""Tells clients that the load named `cplusplus`, whose answers 0.4 words differently."""

_AKS_WORKERS = ("aks", "aksdetect", "aksdetectstream")
_STOCK_MODELS = ("echo", "echo_multi", "invert_image", "base64_decode", "base64_encode")


class Bundled(NamedTuple):
    worker: str
    parameters: Mapping[str, str]
    warnings: tuple[str, ...] = ()


def bundled(worker: object, parameters: Mapping[str, str]) -> Bundled:
    name = check_name(worker, "a worker").lower()
    if name == CPLUSPLUS:
        return _stock_model(dict(parameters))
    if name in _AKS_WORKERS:
        raise NotFound(
            f"the worker '{name}' runs AKS graphs, which cannot run here; "
            "export the model to ONNX and load it with xmodel or onnxruntime"
        )
    if name not in (known := worker_names()):
        raise NotFound(f"there is no worker '{name}'; the workers are {', '.join([*known, CPLUSPLUS])}")
    return Bundled(name, parameters)


def _stock_model(parameters: dict[str, str]) -> Bundled:
    stock = ", ".join(_STOCK_MODELS)
    if not (model := parameters.pop("model", "")):
        raise InvalidRequest(f"the worker '{CPLUSPLUS}' needs the parameter 'model', one of {stock}")
    is_file = model.endswith(".so")
    name = os.path.basename(model).removesuffix(".so").removeprefix("lib") if is_file else model
    if name not in _STOCK_MODELS:
        raise (InvalidRequest if is_file else NotFound)(
            f"the C++ model {model!r} cannot run here: only amdinfer's own do ({stock}). Write yours as a "
            "Python class that derives from amdinfer_worker.Worker; see docs/workers.md"
        )
    worker = name.replace("_", "")
    warning = (
        f"{model} is not opened: its name is taken for amdinfer's own, and the worker {worker} stands in"
    )
    return Bundled(worker, parameters | {WORKER_PARAMETER: CPLUSPLUS}, (warning,) if is_file else ())
