"""Runs a job again and again, with Ctrl-C at each place in turn where Python would run a signal's handler."""

import faulthandler
import itertools
import os
import sys
import traceback

import numpy as np

import amdinfer_client as amd
from tests.support.programs import output_of
from tests.support.triton import CHECKOUT

X = {"x": np.float32([1])}
_HUNG_SECONDS = 60
_STRIDES = {"first_call": 7}
"""For jobs too long to try every place."""
_RUNS_PAST_THE_END = 5
"""A job's length varies with what its threads have done meanwhile."""


def interrupt_everywhere(address, job, transport="auto"):
    """In a process of its own, since a failure may leave any lock held."""
    assert int(output_of(sys.executable, "-m", __name__, address, job, transport, cwd=CHECKOUT)) > 20


class Jobs:
    """Each returns results of the model, or futures of them."""

    def __init__(self, address, transport):
        self._client = client = amd.HttpClient(address, transport=transport, parallelism=2)
        self._stage = amd.InferenceStage(client, "probe", max_in_flight=2)
        self._shedding = amd.InferenceStage(client, "probe", overload="latest")
        self._keyed = amd.InferenceStage(client, "history")

    def infer(self):
        return [self._client.infer("probe", X)]

    def first_call(self):
        self._client.close()
        return self.infer()

    def map(self):
        return list(self._stage.map([X] * 2))

    def map_live(self):
        return list(self._stage.map(X for _ in range(2)))

    def borrow(self):
        (slot := self._stage.borrow({"x": [1]}))["x"][:] = 1
        return list(self._stage.map([slot]))

    def submit(self):
        return [self._stage.submit(X) for _ in range(6)]

    def submit_latest(self):
        return [self._shedding.submit(X) for _ in range(3)][-1:]

    def keyed(self):
        return [{"y": 2 * each["seen"][-1]} for each in self._keyed.map([amd.Item({"x": [1]}, key="k")])]

    def overlap(self):
        responses = amd.inferAsyncOrdered(self._client, "probe", [amd.ImageInferenceRequest(X["x"])] * 2)
        return [{"y": each.getOutputs()[0].getFp32Data()} for each in responses]


def _is_interrupted(job, place):
    places, raised, ignored = itertools.count(), [], []

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(places) == place:
            raised.append(traceback.extract_stack(frame, 4))
            raise KeyboardInterrupt

    # Python ignores one that lands in a finaliser, and `threading` has one for each thread.
    sys.unraisablehook = lambda _: ignored.append(True)
    try:
        sys.setprofile(interrupt)
        try:
            job()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    assert ignored or not raised, f"an interrupt vanished at {raised}"
    return bool(raised)


def _check(outcomes):
    assert outcomes
    for outcome in outcomes:
        assert (outcome if isinstance(outcome, dict) else outcome.result())["y"] == 2


def main(address, name, transport):
    job, interrupted = getattr(Jobs(address, transport), name), 0
    for run in itertools.count():
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        _check(job())
        interrupted += _is_interrupted(job, run * _STRIDES.get(name, 1))
        if run - interrupted > _RUNS_PAST_THE_END:
            _check(job())
            print(interrupted, flush=True)
            os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
