"""A lane's short cut for frames of one layout must answer, refuse, log and count as the long way does."""

import contextlib
import random

import numpy as np
import pytest

import shm
from amdinfer_worker import BadInput, Tensor, Worker
from amdinfer_worker.transports.repeats import Repeat
from shm.memory import host
from tests.support.local_instance import LocalInstance
from tests.support.raw_lane import inline_frame, next_reply, read_reply, shared_frame


def fail(error):
    raise error


ANSWERS = [
    lambda x, out: {"y": x + 1},
    lambda x, out: out,
    lambda x, out: {"y": x[::-1]},
    lambda x, out: {"y": x.astype(">f4")},
    lambda x, out: {"y": x.tolist()},
    lambda x, out: {"y": x.astype(int)},
    lambda x, out: {"y": x[1:]},
    lambda x, out: {"z": x},
    lambda x, out: {"y": x, "z": x},
    lambda x, out: out.clear() or out,
    lambda x, out: None,
    lambda x, out: x.fill(0),
    lambda x, out: fail(BadInput("not welcome")),
    lambda x, out: fail(SystemExit(3)),
]


class Moody(Worker):
    inputs = (Tensor("x", "float32", ["n"]),)
    outputs = (Tensor("y", "float32", ["n"]),)

    def run(self, inputs, out):
        x = inputs["x"]
        if "scale" in inputs.parameters:
            return {"y": x * inputs.parameters["scale"]}
        return ANSWERS[int(x[0])](x, out)


def script(seed, shared):
    """Runs of frames with one layout."""
    chance = random.Random(seed)
    region, start = host.locate(shared)
    for _ in range(40):
        size, kind = chance.choice([2, 3]), chance.choice(["inline", "inline", "scaled", "shared"])
        scale = chance.choice([2, 3])
        for step in range(12):
            mood = chance.randrange(len(ANSWERS)) if step > 2 else 0
            if kind == "shared":
                places = [(region, start + 1), (region, 1 << 40), (1 << 40, 0)] if step > 2 else []
                yield shared_frame((size,), chance.choice([(region, start + 4 * mood)] * 6 + places))
            else:
                x = np.float32([mood, *(chance.random() for _ in range(size - 1))])
                yield inline_frame(x, **{"scale": scale} if kind == "scaled" else {})


def outcome(frames):
    replies = []
    with contextlib.closing(LocalInstance(Moody)) as instance, instance.lane() as lane:
        for frame in frames:
            lane.sendall(frame)
            note, outputs = read_reply(next_reply(lane))
            replies.append((note, {name: array.tolist() for name, array in outputs.items()}))
    tally = instance.descriptors.lanes._reader.tally
    counts = tally.requests, tally.failures, tally.faults, tally.input_bytes, sum(tally.latencies)
    return replies, counts, instance.engine.calls, [line.splitlines()[-1] for line in instance.logged]


@pytest.mark.parametrize("seed", range(3))
def test_the_short_cut_changes_nothing(seed, monkeypatch):
    shared = shm.empty(64, np.float32)
    shared[:] = np.arange(64)
    frames, runs, run = list(script(seed, shared)), [], Repeat.run
    monkeypatch.setattr(Repeat, "run", lambda *arguments: runs.append(1) or run(*arguments))
    short = outcome(frames)
    assert len(runs) > len(frames) / 2
    monkeypatch.setattr(Repeat, "suits", lambda *_: False)
    assert outcome(frames) == short


class Backwards(Worker):
    inputs = (Tensor("x", "float32", [1]),)
    outputs = (Tensor("a", "float32", [1]), Tensor("b", "float32", [1]))

    def run(self, inputs, out):
        return {"b": inputs["x"] + 2, "a": inputs["x"] + 1}


def test_the_outputs_keep_their_order():
    with contextlib.closing(LocalInstance(Backwards)) as instance, instance.lane() as lane:
        for _ in range(6):
            lane.sendall(inline_frame(np.float32([0])))
            outputs = read_reply(next_reply(lane))[1]
            assert [(name, array.item()) for name, array in outputs.items()] == [("b", 2), ("a", 1)]
