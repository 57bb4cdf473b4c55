"""ResNet-50 on ONNX Runtime, for the two workers that amdinfer ran as AKS graphs."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from amdinfer_worker import BadInput, Settings, WorkerError
from amdinfer_worker.loading.extras import require
from amdinfer_worker.loading.files import model_file, named_model
from amdinfer_worker.onnx_serving.model_reader import read_model
from amdinfer_worker.onnx_serving.session import Session

TOP = 5
SIDE = 224
_SHORTER_SIDE = 256
_MAX_ASPECT_RATIO = 16
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]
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
    downloaded = _cache_folder() / "models" / "resnet50" / "model.onnx"
    if not downloaded.is_file():
        raise WorkerError(
            "ResNet-50's weights were not found; on the server, run `amdinfer demo --download-only`, "
            "or name an ONNX file in the parameter 'model'"
        )
    return downloaded


def _cache_folder() -> Path:
    """The rule of `amdinfer_server.cache`, which a worker may not import."""
    if chosen := os.environ.get("AMDINFER_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "amdinfer-triton")


class Classifier:
    """Takes any ImageNet model from one normalised RGB image, channels first, to scores."""

    def __init__(self, settings: Settings) -> None:
        self._pillow = require("PIL.Image")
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
        shorter = min(bgr.shape[:2])
        # Scaled whole, a thin strip would take gigabytes.
        bgr = _centre(bgr, *(min(side, _MAX_ASPECT_RATIO * shorter) for side in bgr.shape[:2]))
        height, width = (_SHORTER_SIDE * side // shorter for side in bgr.shape[:2])
        scaled = self._pillow.fromarray(bgr).resize((width, height), self._pillow.Resampling.BICUBIC)
        rgb = _centre(np.asarray(scaled), SIDE, SIDE).transpose(2, 0, 1)[::-1].astype(np.float32, order="C")
        pixels = (rgb / 255 - _MEAN) / _DEVIATION
        return np.ravel(self._session.run({self._input: pixels[None]}, {})[self._output])


def _centre(image: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]
