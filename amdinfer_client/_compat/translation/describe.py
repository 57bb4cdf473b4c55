"""How a model looks to an amdinfer script."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from amdinfer_client._compat.datatype import VALUES, Value
from amdinfer_client._compat.metadata import ModelMetadata
from shm.tensors.spec import Tensor

if TYPE_CHECKING:
    from amdinfer_client._routing import Signature


class AmdinferWorker(NamedTuple):
    """What scripts expect of one of amdinfer's own workers, beyond what its config says."""

    response_model: str
    metadata_name: str
    platform: str
    runs_a_model: bool = False
    """Such a worker heeds its inputs' names, and its outputs never keep a batch axis of one."""


AMDINFER_WORKERS = {
    "amdinfer_echo": AmdinferWorker("echo", "echo", "cpu"),
    "amdinfer_echomulti": AmdinferWorker("echoMulti", "echoMulti", "cpu"),
    "amdinfer_invertimage": AmdinferWorker("invert_image", "InvertImage", "CPU"),
    "amdinfer_invertvideo": AmdinferWorker("invert_video", "InvertVideo", "CPU"),
    "amdinfer_resnet50": AmdinferWorker("resnet50", "resnet50", "AKS"),
    "amdinfer_resnet50stream": AmdinferWorker("resnet50stream", "resnet50stream", "AKS"),
    "amdinfer_ptzendnn": AmdinferWorker("PTModel", "PtZendnn", "cpu", runs_a_model=True),
    "amdinfer_tfzendnn": AmdinferWorker("TFModel", "TfZendnn", "cpu", runs_a_model=True),
    "amdinfer_migraphx": AmdinferWorker("migraphx", "MIGraphX", "gpu", runs_a_model=True),
    "amdinfer_xmodel": AmdinferWorker("xmodel", "XModel", "XModel", runs_a_model=True),
}
"""By backend name."""


def datatype_of(tensor: Tensor) -> Value:
    return Value.STRING if tensor.is_text or tensor.dtype == object else VALUES[tensor.dtype]


def model_metadata(signature: Signature) -> ModelMetadata:
    worker = AMDINFER_WORKERS.get(signature.backend)
    if worker:
        metadata = ModelMetadata(worker.metadata_name, worker.platform)
    else:
        metadata = ModelMetadata(signature.name, signature.platform or signature.backend)
    for tensor in signature.inputs:
        metadata.addInputTensor(tensor.name, datatype_of(tensor), tensor.dims)
    for tensor in signature.outputs:
        metadata.addOutputTensor(tensor.name, datatype_of(tensor), tensor.dims)
    metadata.setReady(True)  # Triton describes only a model that is ready
    return metadata
