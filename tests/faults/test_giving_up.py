"""Memory that a call has lent stays the worker's until it answers, or provably can no longer touch it."""

import asyncio
import contextlib
import gc
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import amdinfer_client as amd
import shm
from shm.memory import host
from tests.support.exactness import TRANSPORTS
from tests.support.interrupts import interrupt_everywhere
from tests.support.triton import wait_until

LENGTH = 50_000
ENDINGS = ["answer", "timeout", "interrupt", "cancel", "stage"]


def filled(value, shared=True):
    x = shm.empty(LENGTH, np.float32) if shared else np.empty(LENGTH, np.float32)
    x[:] = value
    return x


@contextlib.contextmanager
def alarm(handler, seconds, interval=0):
    """The test runner has an alarm of its own, which is put back."""
    previous = signal.signal(signal.SIGALRM, handler)
    left, _ = signal.setitimer(signal.ITIMER_REAL, seconds, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)
        signal.signal(signal.SIGALRM, previous)


def blocks_in_use():
    shm.trim()
    return sum(len(arena.taken) for arena in host.pool._arenas)


def is_taken(place):
    shm.trim()
    return any(
        (arena.region.id, run.offset) == place for arena in host.pool._arenas for run in list(arena.taken)
    )


def end_a_call(client, transport, ending, x, asked, seconds):
    """The result, or None if the call was given up in time."""
    options = {"transport": transport, "parameters": asked}
    armed = []

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    if ending == "answer":
        return client.infer("witness", {"x": x}, **options)
    with contextlib.suppress(amd.TimeoutError, asyncio.TimeoutError):
        if ending == "timeout":
            return client.infer("witness", {"x": x}, timeout=seconds, **options)
        if ending == "cancel":
            return asyncio.run(asyncio.wait_for(client.infer_async("witness", {"x": x}, **options), seconds))
        if ending == "stage":
            return next(amd.InferenceStage(client, "witness", timeout=seconds, **options).map([{"x": x}] * 3))
        if isinstance(client, amd.GrpcClient):  # An interrupt inside gRPC can hang its other calls for good.
            wait_until(lambda: all(thread.name != "inference-stage" for thread in threading.enumerate()))
        with alarm(interrupt, seconds), contextlib.suppress(KeyboardInterrupt):
            armed.append(True)
            result = client.infer("witness", {"x": x}, **options)
            armed.clear()
            return result
    return None


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_no_request_meets_anothers_memory_however_calls_end(
    probes, protocol, transport, tmp_path, monkeypatch
):
    # An interrupt may land in a library's finaliser, and pytest would then keep the call's frames and arrays.
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    chance, log, bystanders = random.Random(f"{protocol} {transport}"), tmp_path / "runs", []
    before, given_up = blocks_in_use(), 0
    with amd.HttpClient(probes.http) if protocol == "http" else amd.GrpcClient(probes.grpc) as client:
        for value in range(1, 41):
            ending = "answer" if value in (1, 40) else chance.choice(ENDINGS)
            asked = {"value": value, "pause": chance.choice([0, 0.01, 0.03]), "log": str(log)}
            seconds = 10 ** chance.uniform(-4, -1.7)
            result = end_a_call(
                client, transport, ending, filled(value, chance.random() < 0.7), asked, seconds
            )
            given_up += result is None
            assert result is None or (result["y"] == value).all()
            bystanders = [*bystanders[-6:], filled(-1), filled(-1)]  # They take whatever was just freed.
            assert all((array == -1).all() for array in bystanders)
    runs = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    assert [run for run in runs if len(set(run)) > 1] == []
    assert given_up >= 5 and len(runs) >= 40 - given_up
    bystanders = result = None
    wait_until(lambda: gc.collect() is None or blocks_in_use() <= before, 30, "the lent blocks to come back")


@pytest.mark.parametrize("transport", ["reference", "lane"])
def test_blocks_come_back_after_timeouts_though_results_are_held(probes, transport, tmp_path):
    gate, started = tmp_path / "go", tmp_path / "started"
    with amd.HttpClient(probes.http, transport=transport) as client, ThreadPoolExecutor(1) as thread:
        held = [client.infer("probe", {"x": filled(0)})]
        before = blocks_in_use()
        asked = {"until": str(gate), "started": str(started)}
        blocker = thread.submit(client.infer, "probe", {"x": [1]}, "wire", parameters=asked)
        wait_until(started.exists)
        try:
            for value in range(20):
                with pytest.raises(amd.TimeoutError):
                    client.infer("probe", {"x": filled(value)}, parameters=asked, timeout=0.01)
        finally:
            gate.touch()
        blocker.result()
        assert client.infer("probe", {"x": [1]})["y"] == 2
    wait_until(lambda: gc.collect() is None or blocks_in_use() <= before, 30, "the lent blocks to come back")
    assert (held[0]["y"] == 1).all()
    if transport == "reference":  # Those that were still in Triton's queue are never run.
        assert len(started.read_text().split()) == 1


def test_a_request_that_is_running_keeps_its_input_after_a_timeout(probes, tmp_path):
    asked = {"until": str(tmp_path / "go"), "started": str(tmp_path / "started")}
    with amd.HttpClient(probes.http, transport="reference") as client:
        client.infer("probe", {"x": filled(1)})
        gc.collect()
        x, neighbour = filled(2), filled(0)  # Without a neighbour, `trim` would drop the whole region.
        place = host.locate(x)
        try:
            with pytest.raises(amd.TimeoutError):
                client.infer("probe", {"x": x}, parameters=asked, timeout=1)
            del x
            wait_until((tmp_path / "started").exists)
            for _ in range(10):
                time.sleep(0.01)  # Past the time for which every withdrawn request is held.
                gc.collect()
                shm.trim()
                assert host.locate(filled(3)) != place
            assert is_taken(place)
        finally:
            (tmp_path / "go").touch()
        wait_until(lambda: not is_taken(place), 30, "the input to come back")
        assert host.locate(neighbour)[0] == place[0]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_timeout_holds_while_signals_arrive(probes, transport, tmp_path):
    ticks = []

    def tick(*_):
        ticks.append(None)
        if len(ticks) == 1000:
            (tmp_path / "go").touch()  # A call that ignores its timeout ends with an answer.

    with amd.HttpClient(probes.http, transport=transport) as client:
        client.infer("probe", {"x": [1]})
        try:
            with alarm(tick, 0.02, 0.02), pytest.raises(amd.TimeoutError):
                client.infer("probe", {"x": [1]}, parameters={"until": str(tmp_path / "go")}, timeout=0.2)
        finally:
            (tmp_path / "go").touch()
    assert ticks


@pytest.mark.parametrize(
    ("job", "transport"),
    [
        *(("infer", transport) for transport in TRANSPORTS),
        *((job, transport) for job in ("map", "map_live") for transport in ("lane", "wire")),
        *((job, "lane") for job in ("first_call", "submit", "submit_latest", "borrow")),
        ("overlap", "wire"),
    ],
)
def test_an_interrupt_anywhere_comes_out_as_itself_and_the_next_call_works(probes, job, transport):
    interrupt_everywhere(probes.http, job, transport)


def test_interrupted_grpc_calls_share_one_connection(probes, tmp_path):
    def connections():
        ours = psutil.Process().net_connections()
        return sum(bool(each.raddr) and probes.grpc.endswith(f":{each.raddr.port}") for each in ours)

    x, asked = filled(1, shared=False), {"value": 1, "pause": 0.02, "log": str(tmp_path / "runs")}
    with amd.GrpcClient(probes.grpc) as client:
        end_a_call(client, "wire", "answer", x, asked, 0)
        before = connections()
        for _ in range(10):
            assert end_a_call(client, "wire", "interrupt", x, asked, 0.01) is None
        assert connections() <= before + 1
