"""Streams the frames of a video, each with its five likeliest ImageNet classes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from amdinfer_worker import Settings, triton_model
from amdinfer_worker.loading.extras import require
from amdinfer_worker.loading.files import existing_file
from amdinfer_worker.loading.parameters import bounded
from amdinfer_worker.media.imagenet import SIDE
from amdinfer_worker.media.labels import read_labels
from amdinfer_worker.media.video import Video
from amdinfer_worker.media.video_worker import LabelledFrame, VideoWorker
from amdinfer_worker.onnx_serving.classifier import Classifier

_LINE_HEIGHT = 10


class ResNet50Stream(VideoWorker):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._resize = require("cv2").resize
        self._group_size = bounded(settings, "batch_size", 4, 1, 64)
        self._classifier = Classifier(settings)
        classes = self._classifier.class_count
        self._names = [str(index) for index in range(classes)]
        if label_file := settings.text("labels", ""):
            self._names = read_labels(existing_file(settings, label_file), classes)

    def first_labels(self, video: Video) -> Sequence[Any]:
        return [video.width, video.height]

    def process(self, frames: Iterator[np.ndarray]) -> Iterator[LabelledFrame]:
        labelled = map(self._labelled, frames)
        # amdinfer drops a last, incomplete group, and its scripts count on the number of messages.
        while len(group := list(islice(labelled, self._group_size))) == self._group_size:
            yield from group

    def close(self) -> None:
        self._classifier.close()

    def _labelled(self, frame: np.ndarray) -> LabelledFrame:
        labels = [
            {"fill": True, "box": [0, place * _LINE_HEIGHT, SIDE, _LINE_HEIGHT], "label": self._names[index]}
            for place, index in enumerate(self._classifier.best_classes(frame))
        ]
        return self._resize(frame, (SIDE, SIDE)), labels


TritonPythonModel = triton_model(ResNet50Stream)
