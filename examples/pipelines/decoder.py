"""Decode in one process and infer in another, with no copy of a frame between decoder and model.

python examples/pipelines/decoder.py [--frames 100]
"""

import argparse
import multiprocessing
from multiprocessing.queues import Queue
from pathlib import Path

import numpy as np

import amdinfer_client as amd
import shm


def decode(frames: Queue, count: int) -> None:
    for number in range(count):
        frame = shm.empty((1080, 1920, 3), np.uint8)
        frame[:] = 0  # A real decoder writes here: `capture.read(frame)` with OpenCV.
        frame[400:480, 16 * (number % 100) :][:, :80] = 255
        frames.put(amd.Item({"frame": shm.share(frame)}, context=number))
    frames.put(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--frames", type=int, default=100)
    context = multiprocessing.get_context("spawn")
    frames = context.Queue(maxsize=4)  # A full queue holds the decoder back.
    context.Process(target=decode, args=(frames, parser.parse_args().frames), daemon=True).start()
    with amd.Server() as server, amd.NativeClient(server) as client:
        server.setModelRepository(Path(__file__).parent / "repository")
        client.modelLoad("detector")
        with amd.InferenceStage(client, "detector") as stage:
            for result in stage.map(iter(frames.get, None)):
                print(f"frame {result.context}: {result['boxes'].tolist()}")
    print(f"{stage.stats().completed} frames, {stage.stats().copies} copied")


if __name__ == "__main__":
    main()
