"""The nodes of dora.py's dataflows, which run in dora's own environment."""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

sys.path.append(sys.path.pop(0))  # Or `dora` would be this file's neighbour.

import loads
import numpy as np
import pyarrow
from dora import Node

SECONDS = float(os.environ["SECONDS_TO_RUN"])
node, now = Node(), time.monotonic


def inputs():
    return (event for event in node if event["type"] == "INPUT")


def finish(rows):
    Path(os.environ["ROWS"]).write_text(json.dumps(rows))


def camera(number):
    for due in loads.captures(int(number), SECONDS):
        with node.send_output_raw("out", int(np.prod(loads.CAMERA_SHAPE)), {"due": due}) as frame:
            np.frombuffer(frame, np.uint8)[:] = int(number)


def slow():
    ages = []
    for event in inputs():
        time.sleep(loads.MODEL_SECONDS)
        ages.append(now() - event["metadata"]["due"])
    finish({"dora-rs, queue_size 1": loads.describe_ages(ages[loads.CAMERAS :])})


def log():
    rows, answers = {}, inputs()
    node.send_output("out", pyarrow.array(loads.FEATURES[0]))
    next(answers)
    for label, size, window in (
        ("one record a message", 1, 8),
        ("batched by hand", loads.BATCH, loads.IN_FLIGHT),
    ):
        latencies, sent, source, start = [], [], loads.records(SECONDS), now()
        while (batch := list(islice(source, size))) or sent:
            if batch:
                node.send_output("out", pyarrow.array(np.concatenate([row for row, _ in batch])))
                sent.append(batch)
            if len(sent) == window or not batch:
                scores = next(answers)["value"].to_numpy()
                latencies += [now() - due for (_, due), _ in zip(sent.pop(0), scores, strict=True)]
        rows[f"dora-rs, {label}"] = loads.describe_records(latencies, now() - start)
        finish(rows)  # The next way may lose a message, and then never ends.


def score():
    import onnxruntime

    session = onnxruntime.InferenceSession(Path(os.environ["REPOSITORY"], "score/1/model.onnx"))
    for event in inputs():
        scores = session.run(None, {"x": event["value"].to_numpy().reshape(-1, 8)})[0]
        node.send_output("out", pyarrow.array(scores))


def decode():
    rows, answers = {}, inputs()
    for size, shape in loads.FRAMES.items():
        taken, end = [], now() + SECONDS / 2
        while now() < end:
            with node.send_output_raw("out", int(np.prod(shape))) as frame:
                np.frombuffer(frame, np.uint8)[[0, -1]] = 1
                start = now()
            taken.append(next(answers)["value"][0].as_py() - start)
        rows[f"{size}: dora-rs, send_output_raw"] = f"{np.median(taken) * 1e3:10.4f} ms"
    finish(rows)


def receive():
    for event in inputs():
        frame, arrived = event["value"].to_numpy(), now()
        assert frame[0] == frame[-1] == 1
        del frame, event
        node.send_output("out", pyarrow.array([arrived]))


if __name__ == "__main__":
    if sys.argv[1] in ("camera", "log", "decode"):
        time.sleep(3)  # Messages are late or lost until the nodes have found each other.
    globals()[sys.argv[1]](*sys.argv[2:])
