"""A stage's `map` for asyncio. A thread runs the flow; the loop only admits items and takes outcomes."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from amdinfer_client._stage.flow import Flow, reading_for
from amdinfer_client._stage.items import Item, Work
from amdinfer_client._stage.sources import Reader, Source, Via, is_shown, items_from, through
from amdinfer_client._threads import Threads
from shm.interruptible import start_thread


class _Signal(asyncio.Event):
    """An event that any thread may set."""

    def __init__(self) -> None:
        super().__init__()
        self._call_soon = asyncio.get_running_loop().call_soon_threadsafe

    def send(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._call_soon(self.set)

    async def take(self) -> None:
        await self.wait()
        self.clear()


async def run(
    new_flow: Callable[[], Flow], iterables: Sequence[Any], via: Via | None, yields_errors: bool
) -> AsyncGenerator[Any, None]:
    flow, arrived = new_flow(), _Signal()
    done: deque[Work | None] = deque()
    is_awaited = False

    def drive() -> None:
        try:
            with closing(flow.outcomes()) as outcomes:
                for work in outcomes:
                    deliver(work)
        except Exception as error:
            flow.finish(error)
        finally:
            flow.close()
            deliver(None)

    def deliver(work: Work | None) -> None:
        nonlocal is_awaited
        done.append(work)
        if is_awaited:
            is_awaited = False
            arrived.send()

    unfinished: set[Source] = set()
    plain = [through(via, each) if via else each for each in iterables if not isinstance(each, AsyncIterable)]
    threads = [Reader(flow, each, unfinished) for each in plain]
    feeders = [_feeder(flow, each, via, unfinished) for each in iterables if isinstance(each, AsyncIterable)]
    del plain, iterables
    try:
        start_thread(threading.Thread(target=drive, name="inference-stage", daemon=True))
        for thread in threads:
            start_thread(thread)
        while not flow.is_stopped:
            if not done:
                is_awaited = True
                if not done:
                    await arrived.take()
            elif (work := done.popleft()) is None:
                if flow.error:
                    raise flow.error
                return
            else:
                outcome, work.outcome = work.outcome, None
                if not isinstance(outcome, Exception) or is_shown(work, outcome, yields_errors):
                    yield outcome
                for outcome in work.later_results:
                    yield outcome
                work.room.give_back(work.weight)
    except BaseException:
        flow.stop()
        raise
    finally:
        outcome = flow.error = None  # The traceback of either holds this frame.
        for feeder in feeders:
            feeder.cancel()


def _feeder(
    flow: Flow, items: AsyncIterable[Any], via: Via | None, unfinished: set[Source]
) -> asyncio.Task[None]:
    woken = _Signal()
    source, sender = Source(flow, unfinished, woken.send), flow.intake.sender

    async def admit(given: Any) -> None:
        if sender.known is None:
            try:
                with closing(Threads(1)) as thread:
                    await thread.run(sender.signature)
            except Exception as error:
                flow.intake.meter.count(failed=1)
                given = Item(error, getattr(given, "context", None), source=getattr(given, "source", None))  # type: ignore[arg-type]
        source.admit(given)
        if flow.intake.sheds:
            await asyncio.sleep(0)  # It never waits for room, and the consumer needs a turn.
        while source.must_wait():
            await woken.take()

    async def feed() -> None:
        reading_for.set(flow)
        try:
            async for given in items:
                for item in items_from(via, given) if via else (given,):
                    await admit(item)
                    if flow.backlog.is_sealed:
                        return
        except (Exception, asyncio.CancelledError) as error:
            source.end(error)
        else:
            source.end()

    return asyncio.ensure_future(feed())
