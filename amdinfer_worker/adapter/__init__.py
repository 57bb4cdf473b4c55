"""The one place that uses `triton_python_backend_utils`, which exists only inside Triton."""

from __future__ import annotations

import contextlib
import json
import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from amdinfer_worker import config as model_config
from amdinfer_worker.adapter import tensors
from amdinfer_worker.adapter.log import log_fault
from amdinfer_worker.adapter.steps import check_controls
from amdinfer_worker.adapter.streaming import StreamingInstance
from amdinfer_worker.adapter.unary import UnaryInstance
from amdinfer_worker.errors import WorkerError
from amdinfer_worker.loading.fields import unread_fields
from amdinfer_worker.loading.unread import unread_parameters
from amdinfer_worker.running.faults import Faults
from amdinfer_worker.scheduling.arrangement import arrange
from amdinfer_worker.scheduling.states import Sequences
from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import BaseWorker, StreamingWorker, Worker


def complete_config(worker_class: type[BaseWorker], config: Any) -> Any:
    # The setters cannot express ragged inputs, reshapes or a batch delay; Triton reads this very dict.
    fields, directory = config.as_dict(), Path(pb_utils.get_model_dir())
    with _loading(Settings(name=fields["name"], version=directory.name, directory=directory)):
        model_config.complete(fields, worker_class, directory)
    return config


def start_instance(worker_class: type[BaseWorker], args: dict[str, str]) -> UnaryInstance | StreamingInstance:
    if not issubclass(worker_class, Worker | StreamingWorker):
        raise WorkerError(f"{worker_class.__name__} must derive from Worker or StreamingWorker")
    device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
    directory = Path(args["model_repository"], args["model_version"])
    config = json.loads(args["model_config"])
    settings = model_config.settings_from(config, directory, device)
    if not settings.outputs:
        raise WorkerError(
            f"the config of '{settings.name}' lists no outputs, and --disable-auto-complete-config keeps its "
            "worker from filling them in; list its tensors, or drop that flag"
        )
    with _loading(settings):
        arranged = arrange(worker_class, settings)
    check_controls(arranged.sequencing)
    if model_config.has_bytes(arranged.contract) and not tensors.can_carry_bytes():
        raise WorkerError(
            "this Triton's Python backend corrupts BYTES tensors under NumPy 2. Declare text as a flat uint8 "
            "tensor named `text` or `*_text`, install numpy<2, use a Triton that is built for NumPy 2, "
            "or start it with our tritonserver"
        )
    _allow_many_files()
    with _loading(settings):
        listed = [tensor.name for tensor in settings.outputs]
        sequences = (
            Sequences(arranged.sequencing, arranged.contract, listed, directory.parent)
            if arranged.sequencing
            else None
        )
        worker = worker_class(arranged.settings)
    instance: UnaryInstance | StreamingInstance
    if isinstance(worker, StreamingWorker):
        instance = StreamingInstance(worker, arranged, sequences)
    else:
        instance = UnaryInstance(worker, arranged, sequences)
    unread = unread_parameters(worker_class, arranged.settings, arranged.declaration)
    for warning in (*arranged.warnings, *unread_fields(config, settings.fields_read), *unread):
        instance.warn(warning)
    return instance


@contextlib.contextmanager
def _loading(settings: Settings) -> Iterator[None]:
    """Triton reports a failed load, but with no traceback that can be read."""
    try:
        yield
    except WorkerError:
        raise
    except Exception as error:
        Faults(settings.directory, partial(log_fault, settings)).log("the load failed", error)
        raise


def _allow_many_files() -> None:
    """Each client, region and lane takes one, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
