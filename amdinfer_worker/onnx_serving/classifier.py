"""ResNet-50 on ONNX Runtime, for the two workers that amdinfer ran as AKS graphs."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from amdinfer_worker import BadInput, Settings, WorkerError
from amdinfer_worker.loading.cache import resnet50_file
from amdinfer_worker.loading.files import model_file, named_model
from amdinfer_worker.media.imagenet import SIDE, network_input
from amdinfer_worker.onnx_serving.model_reader import read_model
from amdinfer_worker.onnx_serving.session import Session

TOP = 5
_STOCK_GRAPH = "graph_tf_resnet_v1_50"


def _weights_file(settings: Settings) -> Path:
    """The model that the config names or holds, else the one that `amdinfer demo` downloads."""
    if named_model(settings) or any(settings.directory.glob("*model.onnx")):
        return model_file(settings, ".onnx")
    graph = settings.text("aks_graph", _STOCK_GRAPH)
    if not Path(graph).name.startswith(_STOCK_GRAPH):
        raise WorkerError(
            f"the AKS graph {graph!r} cannot run here; export its network to ONNX, "
            "and name that file in the parameter 'model'"
        )
    if not (downloaded := resnet50_file()).is_file():
        raise WorkerError(
            "ResNet-50's weights were not found; on the server, run `amdinfer demo --download-only`, "
            "or name an ONNX file in the parameter 'model'"
        )
    return downloaded


class Classifier:
    """Takes any ImageNet model from one normalised RGB image, channels first, to scores."""

    def __init__(self, settings: Settings) -> None:
        model = read_model(_weights_file(settings))
        self._input, self._output = model.inputs[0].name, model.outputs[0].name
        self._session = Session(model, settings, settings.text("provider", "").strip())
        try:
            self.class_count = len(self._scores(np.zeros((SIDE, SIDE, 3), np.uint8)))
        except BadInput as error:
            raise WorkerError(
                f"the model must take one float32 input of shape [1, 3, {SIDE}, {SIDE}] ({error}); "
                "serve other models with the onnxruntime worker"
            ) from None
        if self.class_count < TOP:
            raise WorkerError(f"the model has {self.class_count} classes; this worker reports the best {TOP}")

    def best_classes(self, bgr: np.ndarray) -> np.ndarray:
        return np.argsort(-self._scores(bgr), kind="stable")[:TOP].astype(np.uint32)

    def close(self) -> None:
        self._session.close()

    def _scores(self, bgr: np.ndarray) -> np.ndarray:
        pixels = network_input(bgr[..., ::-1])
        return np.ravel(self._session.run({self._input: pixels[None]}, {})[self._output])
