"""Streams the negative of each frame of a video."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from amdinfer_worker import triton_model
from amdinfer_worker.media.video_worker import LabelledFrame, VideoWorker


class InvertVideo(VideoWorker):
    def process(self, frames: Iterator[np.ndarray]) -> Iterator[LabelledFrame]:
        return ((np.invert(frame, out=frame), []) for frame in frames)


TritonPythonModel = triton_model(InvertVideo)
