"""Opens the video that a request names, and nothing that the video itself may name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from amdinfer_worker import BadInput, allowed_source
from amdinfer_worker.loading.extras import require
from amdinfer_worker.media.images import check_size

MAX_SOURCE_BYTES = 8192
NETWORK_TIMEOUT_MS = 10_000

# FFmpeg picks a reader by content, and its playlist readers open whatever files and URLs they list.
_CONTAINERS = (
    "mov,matroska,avi,flv,mpeg,mpegts,mpegvideo,ogg,asf,mxf,gif,mjpeg,jpeg_pipe,h264,hevc,yuv4mpegpipe"
)
_FILE_OPTIONS = f"protocol_whitelist;file|format_whitelist;{_CONTAINERS}"
_URL_OPTIONS = (
    "protocol_whitelist;http,https,tcp,tls,rtp,udp|rtsp_transport;tcp|"
    f"format_whitelist;{_CONTAINERS},rtsp,mpjpeg"
)
# OpenCV 4.11 ignores those options. FFmpeg skips an ID3 tag, and looks for a playlist behind it.
_PLAYLIST_STARTS = (b"ffconcat", b"#EXTM3U", b"ID3")
_OPTIONS_VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"


class Video:
    """An open video. Use it in a `with` block."""

    def __init__(self, source_text: np.ndarray, max_pixels: int) -> None:
        cv2 = require("cv2")
        if source_text.size > MAX_SOURCE_BYTES:
            raise BadInput(
                f"send a video's path or URL, of at most {MAX_SOURCE_BYTES} bytes, not its content"
            )
        self._capture = _open(cv2, os.fsdecode(source_text.tobytes()))
        self.rate = float(self._capture.get(cv2.CAP_PROP_FPS))
        self.width = int(self._capture.get(cv2.CAP_PROP_FRAME_WIDTH))
        self.height = int(self._capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        try:
            check_size(self.width, self.height, max_pixels)
        except BadInput:
            self._capture.release()
            raise

    def frames(self) -> Iterator[np.ndarray]:
        """Yield BGR frames until the video ends."""
        while True:
            found, frame = self._capture.read()
            if not found:
                return
            yield frame

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()


def _open(cv2: Any, name: str) -> Any:
    source = allowed_source(name)
    is_file = os.path.isabs(source)
    if is_file and (obstacle := _obstacle(source)):
        raise BadInput(f"Cannot open video file {name!r}: {obstacle}")
    if not is_file and not source.isprintable():
        raise BadInput(f"Cannot open video file {name!r}: a URL must be printable text")
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, NETWORK_TIMEOUT_MS]
    timeouts += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, NETWORK_TIMEOUT_MS]
    # OpenCV takes FFmpeg's options from the environment only.
    os.environ[_OPTIONS_VARIABLE] = _FILE_OPTIONS if is_file else _URL_OPTIONS
    try:
        capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, timeouts)
    finally:
        del os.environ[_OPTIONS_VARIABLE]
    if not capture.isOpened():
        cause = "it is damaged or not a video" if is_file else "it did not answer with a video"
        raise BadInput(f"Cannot open video file {name!r}: {cause}")
    return capture


def _obstacle(path: str) -> str | None:
    if not os.path.isfile(path):
        return "the server has no such file"
    try:
        with open(path.encode(), "rb") as file:
            return "playlists are not followed" if file.read(8).startswith(_PLAYLIST_STARTS) else None
    except UnicodeEncodeError:
        return "its path is not UTF-8; rename it"
    except OSError as error:
        return error.strerror
