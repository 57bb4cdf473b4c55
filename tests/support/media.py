"""Makes the images and videos that workers read, and reads the images that they send."""

import base64
import io

import cv2
import numpy as np


def base64_file(image, kind="PNG", **options):
    """A Pillow image as amdinfer's scripts send a file."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return np.frombuffer(base64.b64encode(file.getvalue()), np.uint8)


def bgr_of(base64_jpeg):
    return cv2.imdecode(np.frombuffer(base64.b64decode(base64_jpeg), np.uint8), cv2.IMREAD_COLOR)


def write_video(path, frames):
    """Write BGR frames at 15 a second: as Motion JPEG in an .avi file, and else as MPEG-4."""
    codec = cv2.VideoWriter_fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, 15, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def photo_video(path, photos, repeats=1):
    """A video that shows each photo for `repeats` frames."""
    frames = [
        cv2.resize(cv2.imread(str(photo)), (384, 256), interpolation=cv2.INTER_AREA) for photo in photos
    ]
    return write_video(path, [frame for frame in frames for _ in range(repeats)])
