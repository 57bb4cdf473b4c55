"""`infer_async` waits on the loop, with no thread of its own."""

import asyncio
import threading

import numpy as np
import pytest

import amdinfer_client as amd

WAYS = [("http", "wire"), ("grpc", "triton-shm"), ("http", "reference"), ("grpc", "lane")]


def x(value, length=1):
    return {"x": np.full(length, value, np.float32)}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize(("client", "transport"), WAYS, indirect=["client"])
def test_a_thousand_calls_wait_with_a_handful_of_threads(client, transport, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    options = {"parameters": {"started": str(started), "until": str(gate)}, "timeout": 200}
    before = threading.active_count()

    async def main():
        calls = asyncio.gather(
            *(client.infer_async("probe", x(n), transport, **options) for n in range(1000))
        )
        try:
            await asyncio.wait_for(until(started.exists), 60)  # So the loop runs while they wait.
            threads = threading.active_count()
        finally:
            gate.touch()
        return threads, await calls

    threads, results = asyncio.run(main())
    assert threads - before <= 7
    assert [(each["y"][0], each.transport) for each in results] == [(n + 1, transport) for n in range(1000)]


def test_calls_overlap_at_the_server(client, transport):
    async def main():
        options = {"parameters": {"sleep": 0.01}}
        return await asyncio.gather(
            *(client.infer_async("rows", x(n, (1, 2)), transport, **options) for n in range(24))
        )

    results = asyncio.run(main()) + asyncio.run(main())
    assert [each["y"][0, 0] for each in results] == list(range(0, 48, 2)) * 2
    assert max(each["batch"][0] for each in results) > 1


def test_large_tensors_and_errors_are_as_for_infer(client, transport):
    async def main():
        large = np.arange(3_000_000, dtype=np.float32)
        assert np.array_equal((await client.infer_async("probe", {"x": large}, transport))["y"], large + 1)
        with pytest.raises(amd.RequestRejectedError, match="not welcome"):
            await client.infer_async("probe", x(-1), transport)
        with pytest.raises(amd.ModelNotFoundError, match="absent"):
            await client.infer_async("absent", x(1), transport)

    asyncio.run(main())


@pytest.mark.parametrize(("client", "transport"), WAYS, indirect=["client"])
def test_calls_that_time_out_or_are_cancelled_leave_no_trace(client, transport, tmp_path):
    """There are more than may be at the server, so some give up while they wait for their turn."""
    started, gate = tmp_path / "started", tmp_path / "gate"
    held = {"parameters": {"started": str(started), "until": str(gate)}}

    async def main():
        await client.infer_async("probe", x(0), transport)
        try:
            first = asyncio.ensure_future(client.infer_async("probe", x(0), transport, **held))
            await asyncio.wait_for(until(started.exists), 60)
            limits = enumerate([60, 0.2] * 135)  # Those to be cancelled must not time out first.
            calls = [client.infer_async("probe", x(n), transport, timeout=limit) for n, limit in limits]
            calls = list(map(asyncio.ensure_future, calls))
            await asyncio.sleep(0)
            for call in (first, *calls[::2]):
                call.cancel()
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
        finally:
            gate.touch()
        assert {type(each) for each in outcomes[::2]} == {asyncio.CancelledError}
        assert all(
            isinstance(each, amd.TimeoutError) and "within 0.2 s" in str(each) for each in outcomes[1::2]
        )
        return await asyncio.gather(*(client.infer_async("probe", x(n), transport) for n in range(5)))

    assert [each["y"][0] for each in asyncio.run(main())] == [1, 2, 3, 4, 5]
    assert not amd._protocols.cooperative._gates
