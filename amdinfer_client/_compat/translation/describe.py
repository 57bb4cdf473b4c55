"""How a model looks to an amdinfer script."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from amdinfer_client._compat.datatype import VALUES, DataType, Value
from amdinfer_client._compat.metadata import ModelMetadata
from amdinfer_client._compat.releases import follows_0_4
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
    "amdinfer_base64decode": AmdinferWorker("", "CPlusPlus", "CPU"),
    "amdinfer_base64encode": AmdinferWorker("", "CPlusPlus", "CPU"),
    "amdinfer_invertvideo": AmdinferWorker("invert_video", "InvertVideo", "CPU"),
    "amdinfer_resnet50": AmdinferWorker("resnet50", "resnet50", "AKS"),
    "amdinfer_resnet50stream": AmdinferWorker("resnet50stream", "resnet50stream", "AKS"),
    "amdinfer_ptzendnn": AmdinferWorker("PTModel", "PtZendnn", "cpu", runs_a_model=True),
    "amdinfer_tfzendnn": AmdinferWorker("TFModel", "TfZendnn", "cpu", runs_a_model=True),
    "amdinfer_migraphx": AmdinferWorker("migraphx", "MIGraphX", "gpu", runs_a_model=True),
    "amdinfer_xmodel": AmdinferWorker("xmodel", "XModel", "XModel", runs_a_model=True),
}
"""By backend name."""
_IN_0_4 = {
    "amdinfer_echomulti": ("echo_multi", None),
    "amdinfer_invertimage": ("invert_image", "output"),
    "amdinfer_base64decode": ("", "output"),
    "amdinfer_base64encode": ("", "output"),
}
"""`response.model`, and the name of each output; None keeps the declared one. Any other worker's is ""."""


class Manner(NamedTuple):
    """Which of amdinfer's workers an endpoint is, and in which release's words it answers."""

    backends: list[str]
    """Of each step, if it is a chain."""
    is_cplusplus: bool
    is_0_4: bool

    @classmethod
    def of(cls, signature: Signature, loaded_as_0_4: bool = False) -> Manner:
        marks = {
            key: value.get("string_value") for key, value in signature.config.get("parameters", {}).items()
        }
        chain = (marks.get("amdinfer_backends") or "").split(",")
        backends = chain if len(chain) > 1 else [signature.backend]
        is_cplusplus = marks.get("amdinfer_worker") == "cplusplus" or "amdinfer_base64" in backends[-1]
        return cls(backends, is_cplusplus, is_cplusplus or len(chain) > 1 or loaded_as_0_4 or follows_0_4())

    @property
    def first(self) -> AmdinferWorker | None:
        return AMDINFER_WORKERS.get(self.backends[0])

    @property
    def last(self) -> AmdinferWorker | None:
        return AMDINFER_WORKERS.get(self.backends[-1])

    def response_model(self) -> str:
        """A step that names no model passes on the name of the one before it."""
        renamed = _IN_0_4 if self.is_0_4 else {}
        names = (
            renamed[backend][0] if backend in renamed else AMDINFER_WORKERS[backend].response_model
            for backend in reversed(self.backends)
            if backend in AMDINFER_WORKERS
        )
        return next(filter(None, names), "")

    def output_name(self, first_input: str | None) -> str | None:
        """The name of every output, or None if they keep the declared ones."""
        if not self.last:
            return None
        return _IN_0_4.get(self.backends[-1], ("", ""))[1] if self.is_0_4 else first_input


def datatype_of(tensor: Tensor) -> Value:
    return Value.STRING if tensor.is_text or tensor.dtype == object else VALUES[tensor.dtype]


def model_metadata(signature: Signature, loaded_as_0_4: bool = False) -> ModelMetadata:
    manner = Manner.of(signature, loaded_as_0_4)
    if manner.is_cplusplus and len(manner.backends) == 1:
        metadata = ModelMetadata("CPlusPlus", "CPU")
    elif worker := AMDINFER_WORKERS.get(signature.backend):
        metadata = ModelMetadata(worker.metadata_name, worker.platform)
    else:
        metadata = ModelMetadata(signature.name, signature.platform or signature.backend)
    for add, tensors in (
        (metadata.addInputTensor, signature.inputs),
        (metadata.addOutputTensor, signature.outputs),
    ):
        for tensor in tensors:
            value = datatype_of(tensor)
            add(
                tensor.name, DataType.BYTES if value is Value.STRING and manner.is_0_4 else value, tensor.dims
            )
    metadata.setReady(True)  # Triton describes only a model that is ready
    return metadata
