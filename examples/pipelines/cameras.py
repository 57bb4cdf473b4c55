"""Four cameras, a detector, then a classifier on each crop. A slow detector drops old frames.

python examples/pipelines/cameras.py [--seconds 5]
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import amdinfer_client as amd
import shm

CAMERAS = {"door": "red", "yard": "green", "gate": "blue", "dock": "red"}
COLOURS = ["red", "green", "blue"]


def camera(detector: amd.InferenceStage, name: str, seconds: float) -> Iterator[amd.Item]:
    """A stand-in that films a moving square, 30 times a second."""
    for number in range(int(30 * seconds)):
        slot = detector.borrow({"frame": (480, 640, 3)})
        slot["frame"][:] = 0
        left = 4 * number % 560
        slot["frame"][200:264, left : left + 64, COLOURS.index(CAMERAS[name])] = 255
        yield amd.Item(slot, context=slot["frame"], source=name)
        time.sleep(1 / 30)


def crops(found: amd.Result) -> Iterator[amd.Item]:
    for top, left, bottom, right in found["boxes"]:
        crop = shm.empty((bottom - top, right - left, 3), np.uint8)  # A resize would write here.
        crop[:] = found.context[top:bottom, left:right]
        yield amd.Item({"crop": crop}, context=(top, left))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=5)
    seconds = parser.parse_args().seconds
    with amd.Server() as server, amd.NativeClient(server) as client:
        server.setModelRepository(Path(__file__).parent / "repository")
        for model in ("detector", "classifier"):
            client.modelLoad(model)
        with (
            amd.InferenceStage(client, "detector", overload="latest") as detector,
            amd.InferenceStage(client, "classifier", max_in_flight=2) as classifier,
        ):
            found = detector.map(*(camera(detector, name, seconds) for name in CAMERAS))
            results = classifier.map(found, via=crops)
            seen = Counter((result.source, COLOURS[result["scores"].argmax()]) for result in results)
    for (name, colour), count in sorted(seen.items()):
        print(f"{name}: {colour} in {count} frames")
    stats = detector.stats()
    print(f"{stats.dropped} frames dropped, {stats.copies} copied; p99 {stats.p99 * 1000:.0f} ms")


if __name__ == "__main__":
    main()
