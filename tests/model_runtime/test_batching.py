from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import model_runtime as mr

NEVER = timedelta(hours=1)
WAIT_TO_FILL = {"is_batch_size_timeout_enabled": True, "timeout_ns": NEVER}


@pytest.fixture(scope="module")
def witness(build):
    """Each element's own value, and the sum and size of the batch that it ran in."""
    return build(
        """(float[n, m] x) => (float[n, m] own, float[n, m] total, int64[n, m] size) {
            own = Identity(x) shape = Shape(x)
            sum = ReduceSum(x) total = Expand(sum, shape)
            count = Size(x) size = Expand(count, shape)
        }"""
    )


def batched(model, rows=None, **options):
    model = mr.popef.Model(model, axis_sizes=rows and {"n": rows})
    return mr.ModelRunner(model, mr.ModelRunnerConfig(**{"batching_dim": 0, "timeout_ns": NEVER, **options}))


def column(*values):
    return {"x": np.float32(values).reshape(-1, 1)}


def flat(result, name):
    return np.asarray(result[name]).ravel().tolist()


def test_split_merge_and_pad(witness):
    with batched(witness, 4) as runner:
        first = runner.executeAsync(column(1, 2, 3, 4, 5, 6))
        assert not first.done()
        second = runner.executeAsync(column(7, 8, 9))
        assert flat(first, "total") == [10] * 4 + [26] * 2
        assert not second.done()
    assert (flat(first, "own"), flat(second, "own")) == ([1, 2, 3, 4, 5, 6], [7, 8, 9])
    assert (flat(second, "total"), flat(second, "size")) == ([26, 26, 9], [4, 4, 4])


@pytest.mark.parametrize(
    "options",
    [
        {"timeout_ns": timedelta(milliseconds=10)},
        {"timeout_ns": 10_000_000},
        {"timeout_ns": timedelta(0)},
        {"is_batch_size_timeout_enabled": True, "batch_size_timeout_ns": timedelta(milliseconds=10)},
        {"flush_on_waiting_outputs": True},
    ],
)
def test_what_sends_a_partial_batch(witness, options):
    runner = batched(witness, 4, **options)
    result = runner.executeAsync(column(5))
    result.wait(30)
    assert (flat(result, "total"), flat(result, "size")) == ([5], [4])


@pytest.mark.parametrize("options", [{"batch_size_timeout_ns": 1}, {"flush_on_waiting_outputs": True}])
def test_what_does_not_send_it(witness, options):
    runner = batched(witness, 2, **options)
    first = runner.executeAsync(column(5))
    runner._schedulers[0]._thread.join(0.05)
    runner.executeAsync(column(6))
    assert flat(first, "total") == [11]


def test_an_axis_of_any_size_is_merged_but_never_split_or_padded(witness):
    with batched(witness, max_batch_size=4, **WAIT_TO_FILL) as runner:
        requests = [column(1), column(2, 3), column(4, 5), column(1, 1, 1, 1, 1), column()]
        results = [runner.executeAsync(request) for request in requests]
    assert [flat(result, "total") for result in results] == [[6], [6, 6], [9, 9], [5] * 5, []]
    assert [flat(result, "size") for result in results] == [[3], [3, 3], [2, 2], [5] * 5, []]


def test_an_axis_of_any_size_does_not_wait_by_default(witness):
    runner = batched(witness)
    result = runner.executeAsync(column(5))
    result.wait(30)
    assert flat(result, "size") == [1]


def test_only_requests_of_one_width_are_merged(witness):
    with batched(witness, 2) as runner:
        results = [runner.executeAsync({"x": np.float32([row])}) for row in ([1], [10, 20], [2], [30, 40])]
    assert [flat(result, "total") for result in results] == [[3], [100, 100], [3], [100, 100]]


def test_blocking_calls_from_threads_share_a_batch(witness):
    runner = batched(witness, 8, thread_safe=True)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(runner.execute, map(column, range(8))))
    assert [flat(result, "own") + flat(result, "total") for result in results] == [[n, 28] for n in range(8)]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.sampled_from([None, 1, 3, 4]),
    axis=st.integers(0, 1),
    requests=st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["new", "array", "bytes"])), max_size=6),
)
def test_any_mix_of_requests_gets_its_own_rows(build, rows, axis, requests):
    axes = ["n, 2", "2, n"][axis]
    model = build(f"(float[{axes}] x) => (float[{axes}] y) {{ y = Neg(x) }}")
    random, pending = np.random.default_rng(0), []
    with batched(model, rows, batching_dim=axis, max_batch_size=5, **WAIT_TO_FILL) as runner:
        for count, memory in requests:
            source = random.random((2, count) if axis else (count, 2), np.float32)
            target = {"new": None, "array": np.zeros_like(source), "bytes": bytearray(source.nbytes)}[memory]
            result = runner.executeAsync({"x": source}, None if target is None else {"y": target})
            pending.append((source, target, result["y"]))
    for source, target, future in pending:
        assert np.array_equal(future.numpy(), -source)
        assert target is None or bytes(target) == (-source).tobytes()


@pytest.mark.parametrize("rows", [None, 4])
def test_a_bad_request_does_not_fail_its_batch(lookup, rows):
    with batched(lookup, rows, **WAIT_TO_FILL) as runner:
        requests = ([1], [0, 7, 0, 0, 0], [2, 1])
        before, bad, after = (runner.executeAsync({"index": np.int64(each)}) for each in requests)
    assert (flat(before, "value"), flat(after, "value")) == ([20], [30, 20])
    with pytest.raises(mr.ExecutionError, match="out of data bounds"):
        bad.wait()


def test_requests_are_checked_by_their_own_rows(arithmetic):
    runner, rows = batched(arithmetic, 4), np.ones((3, 2), np.float32)
    with pytest.raises(mr.InvalidTensorError, match="differ in their rows"):
        runner.execute({"a": rows, "b": rows[:2]})
    with pytest.raises(mr.InvalidTensorError, match="has 16 bytes, and needs 24"):
        runner.executeInto({"a": rows, "b": rows}, {"sum": bytearray(16)})


def test_an_input_without_the_batch_axis_must_be_frozen(build):
    model = build("(float[4, 2] x, float[2] bias) => (float[4, 2] y) { y = Add(x, bias) }")
    with pytest.raises(ValueError, match=r"'bias'.*frozen_inputs"):
        batched(model)
    with pytest.raises(ValueError, match="no such axis"):
        batched(model, batching_dim=2)
    runner = batched(model, timeout_ns=0, frozen_inputs={"bias": np.float32([1, 2])})
    assert runner.execute({"x": np.float32([[10, 20]])})["y"].tolist() == [[11, 22]]


def test_outputs_that_are_not_rows_are_never_shared_out(build):
    model = build("(float[n] x) => (float[m] y) { y = Concat<axis=0>(x, x) }")
    with batched(model, **WAIT_TO_FILL) as runner:
        results = [runner.executeAsync({"x": np.float32([value])}) for value in (1, 2)]
    for result in results:
        with pytest.raises(mr.ExecutionError, match="does not suit this model"):
            result.wait()


def test_a_split_request_may_write_over_its_own_input(build):
    model = build("(float[n] x) => (double[n] y) { y = Cast<to=11>(x) }")
    target = np.zeros(6)
    source = target.view(np.float32)[:6]
    source[:] = 1, 2, 3, 4, 5, 6
    batched(model, 2).execute({"x": source}, {"y": target})
    assert target.tolist() == [1, 2, 3, 4, 5, 6]
