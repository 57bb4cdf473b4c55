"""Lane messages against the real LaneServer: however the bytes are split, each frame gets its own reply."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shm
from shm import limits
from shm.memory import host
from shm.protocol.frames import SIZES, carrying
from tests.support.local_instance import LocalInstance
from tests.support.probe_sources.probes import Rows
from tests.support.raw_lane import inline_frame, next_reply, read_reply, shared_frame
from tests.support.triton import wait_until

REFUSALS = {
    "unwelcome": "not welcome",
    "misnamed": "is unknown",
    "too many rows": "the model takes 8",
    "garbage": "head",
    "no descriptor": "reserved for amdinfer_client",
    "no region": "has no region",
    "outside": "does not lie within",
}
KINDS = st.sampled_from(["inline", "shared", "new region", *REFUSALS]) | st.just("inline")
REQUESTS = st.lists(st.tuples(KINDS, st.integers(0, 8), st.sampled_from([1, 3, 400])), max_size=20)


@pytest.fixture(scope="module")
def instance():
    with contextlib.closing(LocalInstance(Rows)) as made:
        yield made
    assert not made.logged


def frame_and_answer(kind, rows, width, value, stack):
    """A frame, and its answer or a part of its refusal."""
    x = np.full((rows, width), value, np.float32)
    if kind in ("shared", "new region") and rows:
        if kind == "shared":
            shared = shm.empty(x.shape, x.dtype)
            stack.callback(shared.fill, 0)  # Holds the block until the replies are in.
        else:
            region = stack.enter_context(contextlib.closing(host.HostRegion(1 << 16)))
            shared = np.ndarray(x.shape, x.dtype, region.bytes)
        shared[:] = x
        return shared_frame(x.shape, host.locate(shared)), 2 * x
    if kind not in REFUSALS:
        return inline_frame(x), 2 * x
    frame = {
        "unwelcome": lambda: inline_frame(np.full((1, width), -1, np.float32)),
        "misnamed": lambda: inline_frame(x, name="z"),
        "too many rows": lambda: inline_frame(np.ones((9, width), np.float32)),
        "garbage": lambda: SIZES.pack(SIZES.size + width, rows * 7 + 1) + b"\xfe" * width,
        "no descriptor": lambda: carrying(b"\xfe" * width),
        "no region": lambda: shared_frame((1, width), (1 << 40, 0)),
        "outside": lambda: shared_frame((1, width), (host.locate(shm.empty(1))[0], 1 << 40)),
    }[kind]()
    return frame, REFUSALS[kind]


def check_reply(reply, expected):
    note, outputs = read_reply(reply)
    if isinstance(expected, str):
        assert expected in note["message"]
    else:
        assert np.array_equal(outputs["y"], expected) and outputs["batch"].max(initial=0) <= 8


@settings(max_examples=120)
@given(st.lists(REQUESTS, min_size=1, max_size=3), st.integers(0, 1000))
def test_lanes_get_their_own_replies_in_order_however_their_bytes_are_split(instance, scripts, seed):
    chance = random.Random(seed)
    with contextlib.ExitStack() as stack:
        expected, unsent = {}, {}
        for number, script in enumerate(scripts):
            made = [
                frame_and_answer(*request, 100 * number + index, stack)
                for index, request in enumerate(script)
            ]
            lane = stack.enter_context(instance.lane())
            expected[lane] = [answer for _, answer in made]
            unsent[lane] = b"".join(frame for frame, _ in made)
        with ThreadPoolExecutor(len(scripts)) as readers:
            replies = {lane: readers.submit(next_replies, lane, len(expected[lane])) for lane in expected}
            while waiting := [lane for lane, rest in unsent.items() if rest]:
                lane, size = chance.choice(waiting), chance.choice([1, 3, 7, 8, 9, 50, 300, 5000, 100_000])
                lane.sendall(unsent[lane][:size])
                unsent[lane] = unsent[lane][size:]
                time.sleep(0)  # Lets the server see this piece alone.
        for lane, answers in expected.items():
            for reply, answer in zip(replies[lane].result(), answers, strict=True):
                check_reply(reply, answer)


def next_replies(lane, count):
    return [next_reply(lane) for _ in range(count)]


@settings(max_examples=30)
@given(st.integers(0, SIZES.size - 1) | st.integers(limits.MAX_REQUEST_BYTES + 1, 2**32 - 1))
def test_a_size_that_makes_no_sense_ends_only_its_own_lane(instance, size):
    x = np.ones((1, 2), np.float32)
    with instance.lane() as broken, instance.lane() as sound:
        broken.sendall(SIZES.pack(size, 16))
        assert not next_reply(broken)
        sound.sendall(inline_frame(x))
        check_reply(next_reply(sound), 2 * x)


def test_a_caller_may_hang_up_at_any_byte(instance):
    stream = inline_frame(np.ones((1, 2), np.float32)) + shared_frame((1, 2), (1 << 40, 0))
    for end in range(len(stream) + 1):
        with instance.lane() as lane:
            lane.sendall(stream[:end])
    wait_until(lambda: not len(instance.descriptors.lanes))


def test_closing_says_that_what_is_unanswered_has_not_run():
    closing = LocalInstance(Rows)
    with closing.lane() as lane:
        lane.sendall(inline_frame(np.ones((1, 2), np.float32))[:-1])
        closing.close()
        assert read_reply(next_reply(lane))[0]["status"] == "closed"
        assert not next_reply(lane) and not closing.engine.calls
