"""Writes a short video for the examples to use when they are given none: a pan across six photos."""

from pathlib import Path

import cv2

from amdinfer_server.demo import sample_photos

WIDTH, HEIGHT, RATE = 384, 288, 12
PAN, STEP = 24, 2  # Pixels for each photo, and for each frame.


def write_sample_video(folder: str) -> Path:
    path = Path(folder, "sample.mp4")
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), RATE, (WIDTH, HEIGHT))
    for photo in sample_photos():
        scene = cv2.resize(cv2.imread(str(photo)), (WIDTH + PAN, HEIGHT))
        for left in range(0, PAN, STEP):
            writer.write(scene[:, left : left + WIDTH].copy())
    writer.release()
    return path
