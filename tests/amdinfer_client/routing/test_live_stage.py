"""Context, live sources, overload, micro-batches, chains, figures and closing."""

import asyncio
import itertools
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import ml_dtypes
import numpy as np
import prometheus_client
import pytest

import amdinfer_client as amd
import shm
from amdinfer_client import InferenceStage, Item
from tests.support.triton import CHECKOUT, wait_until


def x(value, length=1):
    return {"x": np.full(length, value, np.float32)}


def values(outcomes):
    return [type(each) if isinstance(each, Exception) else each["y"].flat[0] for each in outcomes]


def map_async(stage, *sources, **options):
    async def consume():
        return [outcome async for outcome in stage.map_async(*sources, **options)]

    return asyncio.run(consume())


@pytest.fixture(params=["sync", "async"])
def collect(request):
    if request.param == "async":
        return map_async
    return lambda stage, *sources, **options: list(stage.map(*sources, **options))


class Gate:
    """Parameters with which `probe` notes each run and then waits."""

    def __init__(self, folder):
        self._log, self._gate = folder / "runs", folder / "gate"
        self.parameters = {"started": str(self._log), "until": str(self._gate)}
        self.open = self._gate.touch

    def runs(self):
        return len(self._log.read_text().split()) if self._log.exists() else 0


@pytest.fixture
def gate(tmp_path):
    yield (made := Gate(tmp_path))
    made.open()


def source_threads():
    return [thread for thread in threading.enumerate() if thread.name == "inference-source"]


class TestContext:
    def test_it_comes_back_with_results_and_errors_and_is_never_sent(self, http, transport, collect):
        contexts = [threading.Lock(), ("camera", 2), None, lambda: 0]  # Two cannot even be pickled.
        inputs = [x(1), x(-1), x(3), {"wrong": [1]}]
        items = (Item(each, context, source="yard") for each, context in zip(inputs, contexts, strict=True))
        outcomes = collect(InferenceStage(http, "probe", transport=transport, errors="yield"), items)
        assert values(outcomes) == [2, amd.RequestRejectedError, 4, amd.RequestRejectedError]
        assert [(each.index, each.context, each.source) for each in outcomes] == [
            (index, context, "yard") for index, context in enumerate(contexts)
        ]

    def test_a_raised_error_has_it(self, http):
        with pytest.raises(amd.RequestRejectedError) as caught:
            list(InferenceStage(http, "probe").map([Item(x(-1), "mine")]))
        assert caught.value.context == "mine"


class TestLiveSources:
    def test_results_come_while_the_producer_blocks(self, http, transport):
        frames = queue.SimpleQueue()
        results = InferenceStage(http, "probe", transport=transport).map(iter(frames.get, None))
        for burst in (1, 3, 20):
            for value in range(burst):
                frames.put(x(value))
            assert values(itertools.islice(results, burst)) == list(range(1, burst + 1))
        frames.put(None)
        assert list(results) == []

    def test_no_wake_up_is_lost_whatever_the_timing(self, http):
        """A lost one would stop the stream for good: a source with no room has nothing else to wait for."""

        def dawdling(things, seed):
            rng = random.Random(seed)
            for thing in things:
                if rng.random() < 0.1:
                    time.sleep(rng.choice([0, 1e-4, 3e-4, 1e-3]))
                yield thing

        def stream(width, delay):
            stage = InferenceStage(http, "rows", max_in_flight=width, batch_size=2, max_delay=delay)
            results = stage.map(dawdling((x(n, 2) for n in range(700)), width))
            done.put(values(dawdling(results, -width)))

        done, usual = queue.SimpleQueue(), sys.getswitchinterval()
        sys.setswitchinterval(1e-6)
        try:
            for options in ((2, None), (3, None), (1, 60)):
                threading.Thread(target=stream, args=options, daemon=True).start()
                assert done.get(timeout=60) == list(range(0, 1400, 2))
        finally:
            sys.setswitchinterval(usual)

    def test_a_flood_does_not_crowd_out_another_source(self, http, collect):
        ready = threading.Barrier(2, timeout=30)

        def source(name, count):
            ready.wait()
            yield from (Item(x(value), source=name) for value in range(count))

        results = collect(InferenceStage(http, "probe"), source("flood", 3000), source("trickle", 20))
        for name, count in (("flood", 3000), ("trickle", 20)):
            assert values(each for each in results if each.source == name) == list(range(1, count + 1))
        places = [place for place, each in enumerate(results) if each.source == "trickle"]
        assert places[-1] - places[0] < 1500

    def test_waiting_sources_are_served_in_turns(self, http, gate):
        with InferenceStage(http, "probe", max_in_flight=1, max_age=600, parameters=gate.parameters) as stage:
            served = []
            stage.submit(x(0))
            wait_until(gate.runs)
            for name in "aaaabbcc":
                stage.submit(Item(x(0), source=name)).add_done_callback(
                    lambda f: served.append(f.result().source)
                )
            gate.open()
        assert "".join(served) == "abcabcaa"

    def test_results_may_be_taken_as_they_finish(self, http, gate):
        stage = InferenceStage(http, "probe", errors="yield", parameters=gate.parameters)
        outcomes = stage.map([x(1), {"x": np.ones(1, np.int8)}], ordered=False)
        assert next(outcomes).index == 1
        gate.open()
        assert values(outcomes) == [2]

    def test_threads_submit_and_get_their_own_answers(self, http, transport):
        def push(start):
            return [stage.submit(Item(x(value), value)) for value in range(start, start + 50)]

        with InferenceStage(http, "twins", transport=transport) as stage, ThreadPoolExecutor(4) as threads:
            futures = list(itertools.chain(*threads.map(push, range(0, 200, 50))))
            bad = stage.submit(Item(x(-1), "bad"))
            results = [future.result() for future in as_completed(futures, 60)]
        assert sorted((each.context, each["y"][0]) for each in results) == [(n, n + 1) for n in range(200)]
        assert (type(bad.exception(0)), bad.exception().context) == (amd.RequestRejectedError, "bad")

    def test_submit_waits_for_room_and_a_cancelled_item_never_runs(self, http, gate):
        http.infer("probe", x(0), "lane")
        with InferenceStage(http, "probe", max_in_flight=1, parameters=gate.parameters) as stage:
            first = stage.submit(x(1))
            wait_until(gate.runs)
            assert stage.submit(Item(x(2), source="other")).cancel()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(stage.submit, Item(x(3), source="a")).result(30)
                blocked = thread.submit(stage.submit, Item(x(4), source="a"))
                assert not wait([blocked], 0.1).done
                gate.open()
                assert values([first.result(30), blocked.result(30).result(30)]) == [2, 5]
        assert gate.runs() == 3

    def test_a_callback_may_submit(self, http):
        done = queue.SimpleQueue()

        def again(future):
            if future.result()["y"][0] < 5:
                stage.submit(x(0))
                stage.submit({"x": future.result()["y"]}).add_done_callback(again)
            else:
                done.put(future.result())

        with InferenceStage(http, "probe", max_in_flight=1) as stage:
            stage.submit(x(0)).add_done_callback(again)
            assert values([done.get(timeout=30)]) == [5]


class TestOverload:
    def test_only_the_newest_of_each_source_waits(self, http, transport, gate):
        dropped = []
        options = {"overload": "latest", "on_drop": dropped.append, "parameters": gate.parameters}
        with InferenceStage(http, "probe", transport=transport, **options) as stage:
            stage.submit(x(0))
            wait_until(gate.runs)
            futures = {
                (name, n): stage.submit(Item(x(n), (name, n), source=name)) for n in range(4) for name in "ab"
            }
            assert [error.context for error in dropped] == [(name, n) for n in range(3) for name in "ab"]
            assert stage.stats().depth == 3
            gate.open()
        assert values(futures[name, 3].result(0) for name in "ab") == [4, 4]
        assert futures["a", 0].exception(0) is dropped[0]
        assert isinstance(dropped[0], amd.DroppedError)
        assert (gate.runs(), *stage.stats()[:3]) == (3, 3, 0, 6)

    def test_an_expired_item_never_runs(self, http, transport, gate):
        http.infer("probe", x(0), transport)
        with InferenceStage(
            http, "probe", transport=transport, max_age=0.5, parameters=gate.parameters
        ) as stage:
            stage.submit(x(0))
            wait_until(gate.runs)
            late = [stage.submit(x(n)) for n in range(5)]
            time.sleep(0.5)
            gate.open()
        assert all("max_age" in str(future.exception(0)) for future in late)
        assert gate.runs() == 1

    def test_cameras_are_not_held_back_and_memory_stays_bounded(self, http, gate, collect):
        stage = InferenceStage(http, "probe", overload="latest", parameters=gate.parameters)
        ended = threading.Barrier(3, gate.open, timeout=60)

        def camera(name):
            for n in range(200):
                slot = stage.borrow({"x": (10_000,)})
                slot["x"][0] = n
                yield Item(slot, (name, n))
                assert stage.stats().depth <= 4
            ended.wait()

        results = collect(stage, *map(camera, "abc"))
        assert all(each["y"][0] == each.context[1] + 1 for each in results)
        assert len(results) <= 4
        assert {(name, 199) for name in "abc"} <= {each.context for each in results}
        assert stage.stats().dropped == 600 - len(results)

    @pytest.mark.parametrize(
        "options",
        [
            {"overload": "oldest"},
            {"max_age": 0},
            {"max_age": float("nan")},
            {"max_delay": -1},
            {"max_delay": 2, "max_age": 1},
            {"on_drop": print},
        ],
    )
    def test_a_senseless_option_is_refused_by_name(self, options):
        with pytest.raises(amd.InvalidArgumentError, match=list(options)[-1]):
            InferenceStage("localhost:1", "probe", **options)


class TestMicroBatches:
    def test_records_share_requests_and_a_bad_one_fails_alone(self, http, transport, collect):
        def records():
            row = np.empty(2, np.float32)
            for n in range(40):
                row[:] = -1 if n == 21 else n
                yield Item({"x": row.astype(int) if n == 33 else row}, n)

        stage = InferenceStage(http, "rows", transport=transport, max_delay=60, errors="yield")
        outcomes = collect(stage, records())
        assert values(outcomes) == [amd.RequestRejectedError if n in (21, 33) else 2 * n for n in range(40)]
        assert [(each.index, each.context) for each in outcomes] == [(n, n) for n in range(40)]
        assert [(each["y"].shape, each["batch"], each.version) for each in outcomes[:16]] == [
            ((2,), 8, "1")
        ] * 16
        assert "not welcome" in str(outcomes[21])
        assert stage.stats()[:2] == (38, 2)

    def test_a_batch_that_is_not_full_leaves_after_the_delay(self, http):
        with InferenceStage(http, "rows", max_delay=0.05) as stage:
            start = time.monotonic()
            assert stage.submit({"x": [1.5, 2]}).result(30)["y"].tolist() == [3, 4]
            assert time.monotonic() - start >= 0.05

    def test_submitted_records_are_gathered_too(self, http):
        with InferenceStage(http, "rows", max_delay=60, batch_size=4, output_names={"y": "twice"}) as stage:
            futures = [stage.submit(x(n, 3)) for n in range(6)]
            assert futures[0].result(30)["batch"] == 4
        assert [(f.result(0)["twice"][0], f.result()["batch"]) for f in futures[3:]] == [
            (6, 4),
            (8, 2),
            (10, 2),
        ]

    @pytest.mark.parametrize("ordered", [True, False])
    def test_any_mix_of_items_from_several_sources_gets_its_own_rows(self, http, ordered):
        def source(seed):
            rng, shape = random.Random(seed), (2,)
            for n in range(400):
                if rng.random() < 0.2:
                    shape = rng.choice([(2,), (2,), (3,), (5000,), (1, 2), (3, 2), (11, 2), (0, 2)])
                array = np.full(shape, -1 if rng.random() < 0.03 else 1000 * seed + n, np.float32)
                yield Item({"data": array}, array, source=seed)

        stage = InferenceStage(http, "rows", max_delay=0.002, errors="yield", input_names={"data": "x"})
        outcomes = list(stage.map(*map(source, range(3)), ordered=ordered))
        for each in outcomes:
            if (each.context == -1).any():
                assert isinstance(each, amd.RequestRejectedError)
            else:
                assert np.array_equal(each["y"], 2 * each.context)
        for seed in range(3):
            indexes = [each.index for each in outcomes if each.source == seed]
            assert (indexes if ordered else sorted(indexes)) == list(range(400))

    def test_a_model_with_no_batch_size_says_what_it_needs(self, http):
        with pytest.raises(amd.InvalidArgumentError, match="max_delay needs a batch_size"):
            list(InferenceStage(http, "probe", max_delay=0).map([x(1)]))

    def test_an_output_that_has_no_rows_is_not_split(self, http):
        stage = InferenceStage(http, "touch", max_delay=60, batch_size=4, errors="yield")
        assert all("cannot be split" in str(each) for each in stage.map([x(1), x(2), x(3)]))

    @pytest.mark.parametrize("max_delay", [None, 60])
    def test_strings_and_bf16_are_gathered_split_and_joined(self, http, transport, max_delay):
        words = [[[b""], ["é"]], np.array([[b"\xff\0"]], object), [[word] for word in "abcde"], [[b"z"]]]
        halves = [np.full((len(each), 2), n, ml_dtypes.bfloat16) for n, each in enumerate(words)]
        stage = InferenceStage(http, "texts", transport=transport, batch_size=4, max_delay=max_delay)
        results = list(stage.map({"words": a, "half": b} for a, b in zip(words, halves, strict=True)))
        assert [each["same"].tolist() for each in results] == [
            [[word.encode() if isinstance(word, str) else word] for (word,) in each] for each in words
        ]
        assert [each["twice"].tobytes() for each in results] == [(each + each).tobytes() for each in halves]
        assert {each.version for each in results} == {"1"}


class TestChains:
    def test_a_function_gives_none_one_or_many_and_errors_pass_it_by(self, http, collect):
        def between(result):
            if (count := int(result["y"][0])) == 9:
                raise KeyError("my own bug")
            return x(0) if count == 1 else [Item(x(n), n or None) for n in range(count - 2)] or None

        first = InferenceStage(http, "probe", errors="yield")
        items = [Item(x(n), f"frame {n}", source="yard") for n in (0, 1, 4, -1, 8, 2)]
        outcomes = collect(InferenceStage(http, "twins", errors="yield"), first.map(items), via=between)
        assert values(outcomes) == [1, 1, 2, 3, amd.RequestRejectedError, KeyError, 1]
        assert [each.context for each in outcomes] == [
            "frame 0",
            "frame 4",
            1,
            2,
            "frame -1",
            "frame 8",
            "frame 2",
        ]
        assert {each.source for each in outcomes} == {"yard"}

    def test_an_error_that_is_raised_ends_the_chain_after_the_results_before_it(self, http):
        first, second = InferenceStage(http, "probe"), InferenceStage(http, "probe", input_names={"y": "x"})
        results = second.map(first.map(Item(x(n), n) for n in (1, 2, -1, 4)))
        assert [(each["y"][0], each.context) for each in itertools.islice(results, 2)] == [(3, 1), (4, 2)]
        with pytest.raises(amd.RequestRejectedError, match="not welcome"):
            next(results)

    def test_the_second_model_reads_the_first_ones_output_where_it_lies(self, http, gate):
        handed = []

        def between(result):
            handed.append(result["y"])
            return {"x": result["y"][1000:]}

        frame = shm.empty(100_000, np.float32)
        frame[:] = 1
        first, second = (
            InferenceStage(http, "probe"),
            InferenceStage(http, "probe", parameters=gate.parameters),
        )
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(list, second.map(first.map([{"x": frame}]), via=between))
            wait_until(gate.runs)
            handed[0][-1] = 41  # The second worker has its request already.
            gate.open()
        assert results.result()[0]["y"][[0, -1]].tolist() == [3, 42]
        assert (first.stats().copies, second.stats().copies) == (0, 0)

    def test_a_slow_consumer_holds_back_the_first_source(self, http):
        pulled = itertools.count(1)
        first, second = (InferenceStage(http, "probe", max_in_flight=n) for n in (2, 3))
        results = second.map(
            first.map(x(next(pulled)) for _ in range(1000)), via=lambda each: {"x": each["y"]}
        )
        assert values(itertools.islice(results, 10)) == list(range(3, 13))
        wait_until(lambda: first.stats().completed >= 12)
        results.close()
        assert next(pulled) <= 10 + 2 + 3

    @pytest.mark.parametrize("closed", ["stream", "first stage", "last stage"])
    def test_closing_any_part_ends_a_chain_whose_source_is_quiet(self, http, closed):
        frames, before = queue.SimpleQueue(), set(source_threads())
        first, second = InferenceStage(http, "probe"), InferenceStage(http, "probe")
        middle = first.map(iter(frames.get, None))
        results = second.map({"x": each["y"]} for each in middle)
        frames.put(x(1))
        assert values([next(results)]) == [3]
        {"stream": results, "first stage": first, "last stage": second}[closed].close()
        assert list(results) == []
        wait_until(lambda: len(set(source_threads()) - before) == 1)  # The one inside `frames.get`.
        assert list(middle) == []
        frames.put(x(2))
        wait_until(lambda: not set(source_threads()) - before)
        assert first.stats().completed == 1

    def test_age_counts_from_the_first_stage(self, http):
        results = list(InferenceStage(http, "probe", output_names={"y": "x"}).map([x(1)]))
        time.sleep(0.2)
        second = InferenceStage(http, "probe", max_age=0.2)
        assert (list(second.map(results)), second.stats().dropped) == ([], 1)


class TestFigures:
    def test_they_are_counted_and_exported(self, http):
        stage, wire = (
            InferenceStage(http, "rows", errors="yield", transport=way, parameters={"sleep": 0.01})
            for way in ("lane", "wire")
        )
        assert np.isnan(stage.stats().p50)
        large = {"x": shm.empty((1, 10_000), np.float32)}
        large["x"][:] = 0
        for each in (stage, wire):
            list(each.map([x(1, (1, 2)), x(-1, (1, 2)), x(1, (1, 10_000)), large]))
        stats = stage.stats()
        assert (stats[:5], wire.stats().copies) == ((3, 1, 0, 1, 0), 3)
        assert 0.01 <= stats.p50 <= stats.p90 <= stats.p99
        assert 0 < stats.per_second <= 300

        registry = prometheus_client.CollectorRegistry(auto_describe=True)
        registry.register(amd.StageCollector(near=stage, far=wire))
        sample = registry.get_sample_value
        assert sample("amdinfer_stage_items_total", {"stage": "near", "outcome": "failed"}) == 1
        assert sample("amdinfer_stage_latency_seconds", {"stage": "near", "quantile": "0.99"}) == stats.p99
        assert b'amdinfer_stage_copies_total{stage="far"} 3.0' in prometheus_client.generate_latest(registry)


INTERRUPTED = """
import asyncio, queue, signal, sys
from amdinfer_client import InferenceStage
signal.signal(signal.SIGINT, signal.default_int_handler)
frames = queue.Queue()
frames.put({"x": [1.0]})
stage = InferenceStage(sys.argv[1], "probe")
async def main():
    async for result in stage.map_async(iter(frames.get, None)):
        print(flush=True)
if sys.argv[2] == "async":
    asyncio.run(main())
for result in stage.map(iter(frames.get, None)):
    print(flush=True)
"""


class TestStoppingAndSharing:
    def test_close_wakes_those_who_wait_and_refuses_more(self, http, gate):
        stage = InferenceStage(http, "probe", max_in_flight=1, parameters=gate.parameters)
        item = Item(stage.borrow({"x": (1,)}), source="camera")
        sent = stage.submit(item)
        wait_until(gate.runs)
        held = InferenceStage(http, "probe", max_in_flight=1)
        slot = held.borrow({"x": (1,)})
        with ThreadPoolExecutor(3) as threads:
            waiting = [threads.submit(held.borrow, {"x": (1,)}) for _ in range(2)]
            waiting.append(threads.submit(stage.submit, Item(x(1), source="camera")))
            wait_until(lambda: all(future.running() for future in waiting))
            held.close()
            stage.close(drain=False)
            assert [type(future.exception(30)) for future in (*waiting, sent)] == [amd.StageClosedError] * 4
        for call in (lambda: stage.map([]), lambda: stage.submit(slot), lambda: stage(slot), stage.borrow):
            with pytest.raises(amd.StageClosedError):
                call()
        stage.close()

    def test_close_lets_a_stream_deliver_what_it_has_taken(self, http, gate, collect):
        stage = InferenceStage(http, "probe", max_in_flight=3, parameters=gate.parameters)
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(collect, stage, map(x, itertools.count()))
            wait_until(lambda: stage.stats().depth == 3)
            stage.close()
            gate.open()
        assert values(results.result()) == [1, 2, 3]

    def test_a_call_is_counted_like_any_item(self, http, transport, gate):
        stage = InferenceStage(http, "probe", transport=transport, parameters=gate.parameters)
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(stage, x(1, 10_000))
            wait_until(gate.runs)
            assert stage.stats().depth == 1
            gate.open()
        assert values([call.result()]) == [2]
        for bad in (x(-1), {"x": np.ones(1, np.int8)}, {"x": object()}):
            with pytest.raises(amd.RequestRejectedError) as caught:
                stage(bad)
            assert caught.value.index == 0
        assert stage.stats()[:5] == (1, 3, 0, 2 if transport in ("wire", "triton-shm") else 1, 0)

    def test_four_threads_borrow_from_and_map_over_one_stage(self, http):
        stage = InferenceStage(http, "probe", max_in_flight=4, timeout=30)
        all_hold_one = threading.Barrier(4, timeout=30)

        def frames():
            for n in range(60):
                slot = stage.borrow({"x": (60_000,)})
                slot["x"][:] = n
                if n == 0:
                    all_hold_one.wait()
                yield slot

        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda _: values(stage.map(frames())), range(4)))
        assert (results, stage.free_slots) == ([list(range(1, 61))] * 4, 4)

    @pytest.mark.parametrize("form", ["sync", "async"])
    def test_ctrl_c_ends_a_program_whose_source_is_quiet(self, probes, form):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": CHECKOUT}
        with subprocess.Popen([sys.executable, "-c", INTERRUPTED, probes.http, form], **pipes) as program:
            try:
                assert program.stdout.readline() == b"\n"
                program.send_signal(signal.SIGINT)
                assert program.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
            finally:
                program.kill()

    def test_a_grpc_address_and_a_record_with_no_batch_axis(self, probes):
        with InferenceStage(f"grpc://{probes.grpc}", "rows", transport="wire") as stage:
            record, batch = stage.map([{"x": [1, 2, 3]}, {"x": [[1, 2, 3]]}])
        assert (record["y"].tolist(), batch["y"].tolist()) == ([2, 4, 6], [[2, 4, 6]])

    def test_a_stage_that_is_dropped_leaves_no_thread(self, http):
        before = set(threading.enumerate())
        assert values([InferenceStage(http, "probe", transport="wire").submit(x(1)).result(30)]) == [2]
        wait_until(
            lambda: all(each.name != "inference-stage" for each in set(threading.enumerate()) - before)
        )
