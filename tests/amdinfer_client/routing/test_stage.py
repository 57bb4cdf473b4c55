import asyncio
import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import amdinfer_client as amd
import shm
from amdinfer_client import InferenceStage
from tests.support.observe import footprint, mapped_regions, metric
from tests.support.triton import CHECKOUT, wait_until


def items(values, length=1):
    return ({"x": np.full(length, value, np.float32)} for value in values)


def firsts(results):
    return [result.index if isinstance(result, Exception) else result["y"].flat[0] for result in results]


def collect_async(stage, source):
    async def produce():
        for item in source:
            yield item

    async def consume():
        return [result async for result in stage.map(produce())]

    return asyncio.run(consume())


@pytest.fixture(params=["sync", "async"])
def collect(request):
    return collect_async if request.param == "async" else lambda stage, source: list(stage.map(source))


def test_results_come_in_order_with_variable_shapes(http, transport, collect):
    lengths = [1 + n * n * 7 for n in range(60)]
    source = ({"x": np.full(length, n, np.float32)} for n, length in enumerate(lengths))
    results = collect(InferenceStage(http, "twins", transport=transport), source)
    assert [(result["y"].size, result["y"].max()) for result in results] == list(
        zip(lengths, range(1, 61), strict=True)
    )
    assert {result.transport for result in results} == {transport}


def test_the_best_transport_is_picked(probes, collect):
    assert collect(InferenceStage(probes.http, "probe"), items([1]))[0].transport == "lane"
    (result,) = collect(InferenceStage(probes.http, "foreign"), [{"x": np.ones((9, 50_000), np.float32)}])
    assert (result.transport, result["y"].shape, result["y"].min()) == ("triton-shm", (9, 50_000), 2)


@pytest.mark.parametrize("length", [1, 100_000])
def test_a_producer_may_reuse_its_ordinary_array(http, transport, length):
    def frames():
        frame = np.empty(length, np.float32)
        for n in range(30):
            frame[:] = n
            yield {"x": frame}

    assert firsts(InferenceStage(http, "probe", transport=transport).map(frames())) == list(range(1, 31))


def test_a_large_batch_is_split_and_rejoined_under_other_names(http, transport, collect):
    stage = InferenceStage(
        http,
        "rows",
        transport=transport,
        max_in_flight=2,
        input_names={"data": "x"},
        output_names={"y": "twice"},
    )
    data = np.arange(43 * 3, dtype=np.float32).reshape(43, 3)
    first, second = collect(stage, [{"data": data}, {"data": data[:1]}])
    assert np.array_equal(first["twice"], 2 * data)
    assert np.array_equal(second["twice"], 2 * data[:1])
    assert first["batch"].max() == 8


def test_a_call_passes_other_columns_through(http):
    batch = InferenceStage(http, "rows")({"x": np.ones((20, 2), np.float32), "path": np.arange(20)})
    assert (list(batch), batch["y"].sum()) == (["path", "y", "batch"], 80)


def test_a_bad_item_is_yielded_at_its_place(http, transport, collect):
    source = [*items([10, -1, 20]), {"x": np.ones(1)}, None, *items([30])]
    results = collect(InferenceStage(http, "probe", transport=transport, errors="yield"), source)
    assert firsts(results) == [11, 1, 21, 3, 4, 31]
    assert "not welcome" in str(results[1])
    assert "expected float32" in str(results[3])


def test_a_bad_item_or_producer_raises_after_the_results_before_it(http):
    def failing():
        yield from items([1, 2])
        raise KeyError("the producer")

    for source, error in ((items([1, 2, -1, 4]), amd.RequestRejectedError), (failing(), KeyError)):
        results = InferenceStage(http, "probe").map(source)
        assert firsts([next(results), next(results)]) == [2, 3]
        with pytest.raises(error):
            next(results)


def test_the_producer_is_held_back(http, transport):
    pulled = []
    source = (pulled.append(item) or item for item in items(range(50)))
    for taken, _ in enumerate(
        InferenceStage(http, "probe", transport=transport, max_in_flight=3).map(source)
    ):
        assert len(pulled) <= taken + 3


def test_async_results_do_not_wait_for_the_next_item(http):
    async def main():
        answered = asyncio.Queue()

        async def feedback():
            for item in items(range(5)):
                yield item
                await answered.get()

        results = []
        async for result in InferenceStage(http, "probe").map(feedback()):
            results.append(result)
            answered.put_nowait(None)
        return results

    assert firsts(asyncio.run(asyncio.wait_for(main(), 30))) == [1, 2, 3, 4, 5]


def test_a_slow_item_times_out_alone(http, tmp_path):
    gate = tmp_path / "go"
    stage = InferenceStage(http, "probe", timeout=1, errors="yield", parameters={"until": str(gate)})
    results = stage.map(items([10, 20, 30]))
    assert isinstance(next(results), amd.TimeoutError)
    gate.touch()
    assert firsts(results) == [21, 31]


def borrowed(stage, count, length):
    for n in range(count):
        slot = stage.borrow({"x": (length,)})
        slot["x"][0] = -1 if n % 50 == 49 else n
        yield slot


@pytest.mark.timeout(900)  # It needs most of a minute of CPU, and shares its cores with the other tests.
@pytest.mark.parametrize(("count", "live"), [(200_000, False), (20_000, True)])
def test_many_frames_through_two_slots_leave_both_sides_flat(probes, http, count, live):
    stage = InferenceStage(http, "probe", max_in_flight=2, errors="yield")
    pids, marks = [os.getpid(), *probes.worker_pids("probe")], []
    for n, result in enumerate(stage.map(borrowed(stage, count, 5000), live=live)):
        assert result.index == n if n % 50 == 49 else result["y"][0] == n + 1
        if n in (count // 10, count - 10):
            marks.append([footprint(pid) for pid in pids])
    assert (n, stage.free_slots) == (count - 1, 2)
    for (memory, mappings, files), (memory_after, mappings_after, files_after) in zip(*marks, strict=True):
        assert memory_after - memory < 2 << 20
        assert mappings_after <= mappings
        assert files_after <= files


def test_abandoning_a_stream_returns_every_slot(probes, http, transport):
    stage = InferenceStage(http, "probe", transport=transport, max_in_flight=4)
    held = []
    results = stage.map(held.append(slot) or slot for slot in borrowed(stage, 40, 100_000))
    assert shm.is_shared(held[0]["x"]) if next(results) else False
    results.close()
    assert stage.free_slots == 4

    async def abandon():
        results = stage.map_async(borrowed(stage, 40, 100_000))
        await anext(results)
        await results.aclose()

    asyncio.run(abandon())
    wait_until(lambda: stage.free_slots == 4, 5)
    assert firsts(stage.map(items([5]))) == [6]


def test_borrowing_waits_for_a_slot_and_names_what_it_lacks(http):
    http.modelMetadata("foreign")  # So that only the wait for a slot has to fit the timeout.
    stage = InferenceStage(http, "foreign", max_in_flight=1, timeout=0.2)
    slot = stage.borrow()
    assert slot["x"].shape == (1, 50_000)
    with pytest.raises(amd.TimeoutError, match="all 1 slots"):
        stage.borrow()
    del slot
    assert stage.free_slots == 1
    with pytest.raises(amd.InvalidArgumentError, match="give whole shapes: 'x' float32"):
        InferenceStage(http, "probe").borrow()


def test_every_instance_is_used(probes, http):
    stage = InferenceStage(http, "twins", parameters={"pid": True})
    assert {result["extra"][0] for result in stage.map(items(range(2000)))} == set(
        probes.worker_pids("twins")
    )


def test_waiting_frames_are_batched_and_counted(probes, http):
    time.sleep(1.1)  # Lets earlier tests' counts be flushed.
    before = metric(probes, "amdinfer_requests_total", model="rows", transport="lane")
    stage = InferenceStage(http, "rows", parameters={"sleep": 0.01})
    results = list(stage.map({"x": np.full((1, 2), n, np.float32)} for n in range(40)))
    assert firsts(results) == list(range(0, 80, 2))
    assert max(result["batch"][0] for result in results) > 2
    wait_until(
        lambda: metric(probes, "amdinfer_requests_total", model="rows", transport="lane") == before + 40, 5
    )


def test_an_idle_lane_does_not_run(probes, http):
    http.infer("touch", {"x": [1]}, "lane")
    worker = psutil.Process(*probes.worker_pids("touch"))
    before = sum(worker.cpu_times()[:2])
    time.sleep(1)
    assert sum(worker.cpu_times()[:2]) - before < 0.1


def test_a_busy_lane_lets_other_lanes_and_requests_through(http):
    stop, served = threading.Event(), []
    flood = InferenceStage(http, "rows", max_in_flight=64, parameters={"sleep": 0.02})
    source = ({"x": np.ones((8, 1), np.float32)} for _ in iter(stop.is_set, True))
    flooding = threading.Thread(target=lambda: [served.append(None) for _ in flood.map(source)])
    flooding.start()
    try:
        wait_until(lambda: served)
        for transport in ("wire", "lane"):
            before = len(served)
            assert http.infer("rows", {"x": [[3]]}, transport)["y"] == 6
            assert len(served) - before < 32
    finally:
        stop.set()
        flooding.join()


STREAMER = """
import sys, select, numpy as np, amdinfer_client as amd
own = int(sys.argv[2])
def frames():
    while not select.select([sys.stdin], [], [], 0)[0]:
        yield {"x": np.full((1, 5000), own, np.float32)}
for n, result in enumerate(amd.InferenceStage(sys.argv[1], "rows").map(frames())):
    assert result.transport == "lane" and (result["y"] == 2 * own).all()
    if n % 100 == 0:
        print(n, flush=True)
"""


def test_eight_processes_get_their_own_answers_and_outlive_a_killed_one(probes):
    (worker,) = probes.worker_pids("rows")
    before = mapped_regions(worker)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": CHECKOUT}
    streamers = [
        subprocess.Popen([sys.executable, "-c", STREAMER, probes.http, str(n)], **pipes) for n in range(8)
    ]
    try:
        assert all(streamer.stdout.readline() for streamer in streamers)
        assert mapped_regions(worker) >= 8
        streamers[0].kill()
        assert all(streamer.stdout.readline() for streamer in streamers[1:] * 3)
    finally:
        for streamer in streamers:
            streamer.communicate(timeout=60)
    assert [streamer.returncode for streamer in streamers] == [-9] + [0] * 7
    wait_until(lambda: mapped_regions(worker) <= before, 10, "the worker to unmap their regions")
