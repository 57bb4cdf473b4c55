"""A stage's `map` for asyncio. Threads wait for the answers, each on a lane of its own if it can."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from amdinfer_client._stage.items import Item
from amdinfer_client._stage.sender import Sender

_END = object()


async def run(
    sender: Sender,
    open_item: Callable[[int, Any], Item],
    collect: Callable[[Item, Any], Any],
    max_in_flight: int,
    items: Iterable[Any] | AsyncIterable[Any],
) -> AsyncGenerator[Any, None]:
    loop = asyncio.get_running_loop()
    threads = ThreadPoolExecutor(max_in_flight + 1, "inference-stage")
    window: asyncio.Queue[tuple[Item, asyncio.Future[Any] | None] | None] = asyncio.Queue()
    room = asyncio.Semaphore(max_in_flight)
    unfinished: set[Item] = set()

    async def feed() -> None:
        try:
            with suppress(Exception):  # Fetched off the loop; a failure shows again with the first item.
                await loop.run_in_executor(threads, sender.signature)
            index = 0
            await room.acquire()
            async for given in items if isinstance(items, AsyncIterable) else _off_the_loop(items, threads):
                item = open_item(index, given)
                unfinished.add(item)
                index += 1
                for piece in item.pieces or (None,):
                    answer = None if piece is None else loop.run_in_executor(threads, sender.infer, piece)
                    window.put_nowait((item, answer))
                    await room.acquire()
        finally:
            window.put_nowait(None)

    feeder = asyncio.ensure_future(feed())
    answer = None
    try:
        while entry := await window.get():
            item, answer = entry
            if answer is not None:
                await asyncio.wait([answer])
            outcome = collect(item, answer)
            room.release()
            if outcome is not None:
                unfinished.remove(item)
                yield outcome
        await feeder
    finally:
        feeder.cancel()
        waiting = [entry[1] for _ in range(window.qsize()) if (entry := window.get_nowait())]
        for future in filter(None, [answer, *waiting, feeder]):
            if not future.cancel() and not future.cancelled():
                future.exception()  # Seen, so that asyncio does not log it.
        for item in unfinished:
            item.release()
        threads.shutdown(wait=False, cancel_futures=True)


async def _off_the_loop(items: Iterable[Any], threads: ThreadPoolExecutor) -> AsyncIterator[Any]:
    source, loop = iter(items), asyncio.get_running_loop()
    while (given := await loop.run_in_executor(threads, next, source, _END)) is not _END:
        yield given
