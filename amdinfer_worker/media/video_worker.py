"""The base of the video workers: amdinfer's request parameters and its JSON messages."""

from __future__ import annotations

import json
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from amdinfer_worker import Arrays, BadInput, Inputs, Settings, StreamingWorker, Tensor
from amdinfer_worker.loading.extras import require
from amdinfer_worker.media.images import jpeg_base64, pixel_limit
from amdinfer_worker.media.video import Video

LabelledFrame = tuple[np.ndarray, Sequence[Any]]


class VideoWorker(StreamingWorker):
    """Sends the frame rate, then one message for each frame."""

    inputs = (Tensor("video_text", np.uint8, [-1]),)
    outputs = (Tensor("message_text", np.uint8, [-1]),)

    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__(settings)
        require("cv2")
        self._max_pixels = pixel_limit(self.settings)

    @abstractmethod
    def process(self, frames: Iterator[np.ndarray]) -> Iterator[LabelledFrame]:
        """Turn BGR frames into the frames to send, each with its labels."""

    def first_labels(self, video: Video) -> Sequence[Any]:
        """The labels that go with the frame rate."""
        return []

    def stream(self, inputs: Inputs) -> Iterator[Arrays]:
        key, count = str(inputs.parameters.get("key", "")), _count(inputs)
        with Video(inputs["video_text"], self._max_pixels) as video:
            yield _message(key, f"{video.rate:f}", self.first_labels(video))
            for frame, labels in self.process(islice(video.frames(), count)):
                yield _message(key, "data:image/jpg;base64," + jpeg_base64(frame).decode(), labels)


def _count(inputs: Inputs) -> int:
    value = inputs.parameters.get("count", sys.maxsize)
    # Scripts take the count from OpenCV, which gives it as a float.
    digits = str(value).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 20):
        raise BadInput(f"the parameter 'count' must be a number of frames, 0 or more, not {value!r}")
    return min(int(digits), sys.maxsize)


def _message(key: str, image: str, labels: Sequence[Any]) -> Arrays:
    text = json.dumps({"key": key, "data": {"img": image, "labels": labels}})
    return {"message_text": np.frombuffer(bytearray(text, "ascii"), np.uint8)}
