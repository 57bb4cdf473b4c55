"""A lane's mailbox: however its two ends miss each other, a frame runs once or not at all."""

import contextlib
import random
import time
from math import inf

import numpy as np
import pytest

import shm
from amdinfer_client import HttpClient
from amdinfer_worker import Tensor, Worker
from shm.link import mailbox, spin
from shm.link.lane import Lane, LaneClosed, NotTaken
from shm.protocol import frames
from tests.support.local_instance import LocalInstance
from tests.support.observe import metric
from tests.support.raw_lane import inline_frame, next_reply, read_reply
from tests.support.triton import wait_until

if not mailbox.IS_SUPPORTED:
    pytest.skip("needs an x86 processor", allow_module_level=True)


class Recorder(Worker):
    """`x` is a number, a pause, and how many copies of the number to return."""

    inputs = (Tensor("x", "float64", [3]),)
    outputs = (Tensor("y", "float64", [-1]),)

    def __init__(self):
        self.seen = []

    def run(self, inputs, out):
        number, pause, copies = inputs["x"]
        self.seen.append(number)
        time.sleep(pause)
        return {"y": np.full(int(copies), number)}


def frame_of(number, pause=0, copies=1):
    return inline_frame(np.float64([number, pause, copies]))


def call(lane, frame):
    """The reply's numbers or status, and whether the frame went by the mailbox."""
    if not (reply := (boxed := lane.call_by_mailbox(frame, inf, None))):
        lane.send(frame, inf)
        reply = lane.receive(inf)
    note, outputs = read_reply(reply)
    return note.get("status") or outputs["y"].tolist(), bool(boxed)


@pytest.fixture
def ends(monkeypatch):
    """An instance, and a lane whose last frame went by its mailbox. Neither end ever gives up spinning."""
    monkeypatch.setenv(spin.SPIN_VARIABLE, "5000")
    monkeypatch.setattr(spin, "_LONGEST_REST", 0)
    with (
        contextlib.closing(LocalInstance(Recorder)) as instance,
        contextlib.closing(Lane(instance.lane(), 0, offers_mailbox=True)) as lane,
    ):
        assert any(call(lane, frame_of(0))[1] for _ in range(2000))
        instance.engine.worker.seen.clear()
        yield instance, lane
    assert not instance.logged


def claim_to_listen(instance, lane):
    """As a caller sees it when the worker stops watching just after the caller has looked."""
    wait_until(lambda: not lane.mailbox.cells[mailbox.LISTENING])
    lane.mailbox.cells[mailbox.LISTENING] = 1


def test_each_frame_runs_once_and_gets_its_own_reply_whichever_end_is_late(ends):
    (instance, lane), chance, boxed = ends, random.Random(1), 0
    for number in range(400):
        late = chance.choice([0] * 6 + [0.004, 0.005, 0.007])
        copies = chance.choice([1, 1, 1, 0, 100, mailbox.FRAME_BYTES // 8])
        pause = chance.choice([0, late])
        time.sleep(late - pause)
        answer, by_mailbox = call(lane, frame_of(number, pause, copies))
        assert answer == [number] * copies and not lane.owed
        boxed += by_mailbox
    assert instance.engine.worker.seen == list(range(400)) and boxed


def test_a_frame_that_the_worker_missed_is_rung_for(ends):
    claim_to_listen(*ends)
    assert call(ends[1], frame_of(7)) == ([7], True) and ends[0].engine.worker.seen == [7]


def test_a_refused_frame_leaves_the_lane_in_step(ends):
    _, lane = ends
    for number in range(20):
        assert call(lane, inline_frame(np.float32([1])))[0] == frames.Status.REJECTED
        assert call(lane, frame_of(number))[0] == call(lane, frame_of(number))[0] == [number]


def test_a_replaced_model_runs_nothing_more(ends):
    instance, lane = ends
    claim_to_listen(instance, lane)
    instance.engine.turns.is_replaced[0] = 1
    assert call(lane, frame_of(1)) == (frames.Status.CLOSED, True) and not instance.engine.worker.seen


@pytest.mark.parametrize("was_taken", [False, True])
def test_the_caller_knows_whether_a_lost_worker_had_taken_the_frame(ends, was_taken, monkeypatch):
    instance, lane = ends
    claim_to_listen(instance, lane)
    (end,) = instance.descriptors.lanes._lanes.values()

    def lose_the_worker(self, cells, *_):
        if was_taken:
            cells[mailbox.ASKED] = 0
        end.connection.shutdown(2)
        return 0

    monkeypatch.setattr(spin.Spinner, "watch", lose_the_worker)
    with pytest.raises(LaneClosed) as raised:
        call(lane, frame_of(1))
    assert isinstance(raised.value, NotTaken) != was_taken


def test_a_timeout_is_kept(ends):
    claim_to_listen(*ends)
    with ends[0].engine.turns, pytest.raises(TimeoutError):
        ends[1].call_by_mailbox(frame_of(1), time.monotonic() + 0.02, held := object())
    assert list(ends[1].owed) == [held]


def test_a_caller_that_scribbles_on_its_mailbox_harms_no_other(ends):
    (instance, lane), chance = ends, random.Random(2)
    box = lane.mailbox
    with instance.lane() as other:
        for number in range(200):
            size = chance.choice([-1, 0, 7, 8, 9, 200, mailbox.FRAME_BYTES, 1 << 40])
            noise = frames.SIZES.pack(size % 2**32, chance.randrange(300)) + chance.randbytes(200)
            box.pages[mailbox.REQUEST : mailbox.REQUEST + len(noise)] = noise
            box.cells[mailbox.ASKED] = size
            lane.send(mailbox.RING, inf)
            assert lane.receive(inf)
            other.sendall(frame_of(number))
            assert read_reply(next_reply(other))[1]["y"].tolist() == [number]
    assert instance.engine.worker.seen == list(range(200))


def test_results_of_quick_calls_stay_valid_and_each_call_is_counted(probes, monkeypatch):
    monkeypatch.setenv(spin.SPIN_VARIABLE, "300")
    counted = metric(probes, "amdinfer_requests_total", model="touch", transport="lane")
    x, kept = shm.empty(2, np.float32), []
    with HttpClient(probes.http, transport="lane", timeout=60) as client:
        for number in range(3000):
            x[:] = number
            kept.append(client.infer("touch", {"x": x})["y"])
    assert np.concatenate(kept).tolist() == list(range(0, 6000, 2))
    wait_until(
        lambda: metric(probes, "amdinfer_requests_total", model="touch", transport="lane") == counted + 3000
    )


@pytest.mark.parametrize(("quotas", "spins"), [([], True), ([4, 2], True), ([4, 1.5], False)])
def test_nothing_spins_under_a_quota_of_less_than_two_cores(monkeypatch, quotas, spins):
    monkeypatch.setattr(spin, "cpu_quotas", lambda: quotas)
    assert bool(spin._usual_microseconds.__wrapped__()) == spins
