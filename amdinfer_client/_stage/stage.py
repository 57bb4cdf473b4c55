"""A model as one step of a pipeline."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from math import inf
from typing import Any, Literal, TypeVar, overload

import numpy as np

import shm
from amdinfer_client._client import Client
from amdinfer_client._clients import GrpcClient, HttpClient
from amdinfer_client._errors import InvalidArgumentError
from amdinfer_client._limits import NOT_GIVEN, Timeout
from amdinfer_client._protocols.base import Parameters
from amdinfer_client._routing import Result
from amdinfer_client._routing.choosing import check_transport
from amdinfer_client._routing.inputs import checked_parameters
from amdinfer_client._routing.request import Patience
from amdinfer_client._stage import sources
from amdinfer_client._stage.batches import Batcher
from amdinfer_client._stage.binding import OnThreads, is_bound
from amdinfer_client._stage.errors import DroppedError, StageClosedError
from amdinfer_client._stage.flow import Flow
from amdinfer_client._stage.intake import MAX_IN_FLIGHT, Intake
from amdinfer_client._stage.items import Item, Work
from amdinfer_client._stage.meter import Meter, StageStats
from amdinfer_client._stage.pushing import Pusher
from amdinfer_client._stage.sender import Sender
from amdinfer_client._stage.slots import Slot, Slots
from amdinfer_client._stage.sources import Via
from shm import forks
from shm.tensors.spec import describe

Inputs = Mapping[str, Any]
SomeStage = TypeVar("SomeStage", bound="InferenceStage")
_RESENDS = 2
"""So that an item which itself kills the worker cannot do so for ever."""


class _Running:
    """A stage's streams. A forked child has none of them."""

    def __init__(self) -> None:
        self.reset_in_child()
        forks.watch(self)

    def reset_in_child(self) -> None:
        self._flows: set[weakref.ref[Flow]] = set()
        self.calls: set[Work] = set()
        self.pusher: Pusher | None = None
        self.starting = threading.Lock()

    def add(self, flow: Flow) -> None:
        self._flows.add(weakref.ref(flow, self._flows.discard))

    def flows(self) -> list[Flow]:
        return [flow for reference in list(self._flows) if (flow := reference())]

    def depth(self) -> int:
        return len(self.calls) + sum(flow.depth for flow in self.flows())


class InferenceStage:
    """Runs streams of inputs through `model`, on the best transport that the server allows.

    `client` is a client, an address, or a function that gives either. Threads may share a stage.
    docs/streaming.md has the options.
    """

    def __init__(
        self,
        client: Client | str | Callable[[], Client | str],
        model: str,
        *,
        version: str = "",
        transport: str | None = None,
        max_in_flight: int | None = None,
        timeout: Timeout = NOT_GIVEN,
        errors: Literal["raise", "yield"] = "raise",
        input_names: Mapping[str, str] | None = None,
        output_names: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        max_delay: float | None = None,
        overload: Literal["block", "latest"] = "block",
        max_age: float | None = None,
        on_drop: Callable[[DroppedError], object] | None = None,
        parameters: Parameters | None = None,
        resend: bool = False,
        reconnect: float = 30.0,
    ) -> None:
        if max_in_flight is not None and not 1 <= max_in_flight <= MAX_IN_FLIGHT:
            raise InvalidArgumentError(
                f"max_in_flight must be from 1 to {MAX_IN_FLIGHT}, not {max_in_flight}"
            )
        if errors not in ("raise", "yield"):
            raise InvalidArgumentError(f"errors must be 'raise' or 'yield', not {errors!r}")
        if batch_size is not None and batch_size < 1:
            raise InvalidArgumentError(f"batch_size must be at least 1, not {batch_size}")
        _check_live_options(max_delay, overload, max_age, on_drop)
        client = client() if callable(client) else client
        self._owns_client = isinstance(client, str)
        self._client = _client_for(client) if isinstance(client, str) else client
        transport = transport or self._client._transport
        check_transport(transport)
        self._sender = Sender(
            self._client._router,
            model,
            version,
            transport,
            checked_parameters(parameters),
            self._client._limit(timeout),
            Patience(reconnect, _RESENDS if resend else 0),
        )
        self._yields_errors = errors == "yield"
        self._input_names = dict(input_names or {})
        meter = Meter()
        names = self._input_names, dict(output_names or {})
        batcher = Batcher(batch_size, max_delay is not None, *names, partial(meter.count, copies=1))
        self._intake = Intake(
            self._sender, batcher, meter, max_in_flight, max_delay, overload == "latest", max_age, on_drop
        )
        self._slots = Slots(self._intake.capacity)
        self._is_closed = self._is_stopped = False
        self._running = _Running()

    @overload
    def map(
        self,
        items: Iterable[Any],
        *more: Iterable[Any],
        via: Via | None = ...,
        ordered: bool = ...,
        live: bool | None = ...,
    ) -> Generator[Any, None, None]: ...
    @overload
    def map(
        self, items: AsyncIterable[Any], *more: Any, via: Via | None = ..., ordered: bool = ...
    ) -> AsyncGenerator[Any, None]: ...
    def map(
        self, items: Any, *more: Any, via: Via | None = None, ordered: bool = True, live: bool | None = None
    ) -> Any:
        """Yield the `Result` of each item of these sources. An async iterable gives an async generator.

        An item that fails has its exception raised or yielded at its place, with the position in `.index`.
        `via` turns each thing that a source gives into none, one or many items. Each source is read on a
        thread of its own, unless `live=False` or it is seen to need yours. Then results wait while it blocks.
        """
        given, intake = self._checked((items, *more)), self._intake
        is_async = any(isinstance(each, AsyncIterable) for each in given)
        if live is not None and not live and (more or is_async or intake.sheds):
            raise InvalidArgumentError(
                "live=False is for one ordinary iterable, and a stage that drops nothing"
            )
        if is_async:
            return self.map_async(*given, via=via, ordered=ordered)
        # These never have a result waiting while the source blocks, so they need no thread.
        is_at_hand = type(items) in (list, tuple) and not via
        goes_singly = intake.max_in_flight == 1 and intake.max_delay is None and not via
        iterables = [sources.through(via, each) if via else each for each in given]
        if more or intake.sheds:
            live = True
        elif is_at_hand or goes_singly:
            live = False
        elif live is None:
            live = not is_bound(iterables[0])
        iterables = OnThreads(iterables) if live else iterables
        return sources.run(partial(self._new_flow, ordered), iterables, live, self._yields_errors)

    def map_async(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *more: Any,
        via: Via | None = None,
        ordered: bool = True,
    ) -> AsyncGenerator[Any, None]:
        """`map` for `async for`, over either kind of iterable."""
        from amdinfer_client._stage.asynchronous import run

        return run(partial(self._new_flow, ordered), self._checked((items, *more)), via, self._yields_errors)

    def submit(self, item: Inputs | Item) -> Future[Result]:
        """Send one item, from any thread. Waits only while its source has the stage's fill of items."""
        self._check_open()
        if self._running.pusher is None:
            with self._running.starting:
                if self._running.pusher is None:
                    self._running.pusher = pusher = Pusher(self._intake)
                    weakref.finalize(self, pusher.flow.seal).atexit = False
                    self._watch(pusher.flow)
        return self._running.pusher.submit(item if isinstance(item, Item) else Item(item))

    def __call__(self, batch: Inputs) -> dict[str, Any]:
        """Run one batch of columns, as Ray Data's `map_batches` does. Other columns pass through."""
        self._check_open()
        names = {tensor.name for tensor in self._sender.signature().inputs}
        inputs = {
            name: column for name, column in batch.items() if self._input_names.get(name, name) in names
        }
        result = self._run_one(inputs or batch)
        return {**{name: column for name, column in batch.items() if name not in inputs}, **result}

    def borrow(self, shapes: Mapping[str, Sequence[int]] | None = None, *, device: str = "cpu") -> Slot:
        """Shareable input arrays to decode into. Waits while all slots are out, unless the stage drops items.

        `shapes` names the arrays. Without it they are all of the model's inputs, for one sample.
        """
        self._check_open()
        signature = self._sender.signature()
        own_names = {theirs: ours for ours, theirs in self._input_names.items()}
        declared = {own_names.get(tensor.name, tensor.name): tensor for tensor in signature.inputs}
        if shapes is None:
            batch = (1,) if signature.max_batch_size else ()
            shapes = {name: (*batch, *tensor.dims[len(batch) :]) for name, tensor in declared.items()}
        for name, shape in shapes.items():
            if name not in declared or -1 in shape:
                raise InvalidArgumentError(
                    f"cannot borrow '{name}' {list(shape)}; give whole shapes: {describe(signature.inputs)}"
                )
        if self._intake.max_delay is not None:
            self._intake.batcher.learn(signature)
            self._slots.grow_to(self._intake.capacity)
        # Where dropping bounds the memory, a camera must not wait.
        slot = Slot() if self._intake.sheds else self._slots.take(self._sender.timeout)
        for name, shape in shapes.items():
            dtype = declared[name].dtype
            slot[name] = np.full(shape, b"", dtype) if dtype.hasobject else shm.empty(shape, dtype, device)
        return slot

    @property
    def free_slots(self) -> int:
        return self._slots.free

    def stats(self) -> StageStats:
        return self._intake.meter.read(self._running.depth())

    def close(self, drain: bool = True) -> None:
        """Take no more items, and wake all who wait in `borrow` or `submit`. Harmless to repeat.

        With `drain`, the items already taken still get their results, and this waits for those of `submit`.
        """
        self._is_closed, self._is_stopped = True, self._is_stopped or not drain
        self._slots.close()
        for flow in self._running.flows():
            flow.finish() if drain else flow.stop()
        if self._running.pusher and drain:
            self._running.pusher.join()
        if self._owns_client and not self._running.depth():
            self._client.close()

    def __enter__(self: SomeStage) -> SomeStage:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(drain=kind is None)

    def _run_one(self, inputs: Inputs) -> Result:
        intake, calls = self._intake, self._running.calls
        work = intake.open(inputs, 0, None, changes_thread=False)
        if work.outcome is None and work.form.is_request and not intake.sheds:
            try:  # A flow would cost as much as a small request.
                calls.add(work)
                intake.call(work, self._check_draining)
            finally:
                calls.discard(work)
        else:
            with closing(self._new_flow(True)) as flow:
                flow.admit(work)
                flow.seal()
                list(flow.outcomes())
        try:
            if isinstance(work.outcome, Exception):
                raise work.outcome
            return work.outcome
        finally:
            work.outcome = None  # An error's traceback holds this frame.

    def _new_flow(self, ordered: bool) -> Flow:
        self._check_open()
        return self._watch(Flow(self._intake, ordered))

    def _watch(self, flow: Flow) -> Flow:
        self._running.add(flow)
        if self._is_closed:  # Just now, on another thread.
            flow.finish()
        return flow

    def _check_open(self) -> None:
        if self._is_closed:
            raise StageClosedError("the stage is closed")

    def _check_draining(self) -> None:
        if self._is_stopped:
            self._check_open()

    def _checked(self, iterables: tuple[Any, ...]) -> tuple[Any, ...]:
        self._check_open()
        if any(isinstance(each, Mapping | Item) for each in iterables):
            raise InvalidArgumentError("map takes an iterable of inputs; for one request, pass [inputs]")
        return iterables


def _client_for(address: str) -> Client:
    is_grpc = address.strip().lower().startswith(("grpc://", "grpcs://"))
    return GrpcClient(address) if is_grpc else HttpClient(address)


def _check_live_options(max_delay: Any, overload: str, max_age: Any, on_drop: Any) -> None:
    if max_delay is not None and not (isinstance(max_delay, numbers.Real) and 0 <= float(max_delay) < inf):
        raise InvalidArgumentError(f"max_delay is seconds from 0, not {max_delay!r}")
    if overload not in ("block", "latest"):
        raise InvalidArgumentError(
            f"overload must be 'block' or 'latest', not {overload!r}; for a deadline, give max_age"
        )
    if max_age is not None and not (
        isinstance(max_age, numbers.Real) and (max_delay or 0) < float(max_age) < inf
    ):
        raise InvalidArgumentError(f"max_age is seconds above 0 and above max_delay, not {max_age!r}")
    if on_drop is not None and not (callable(on_drop) and (overload == "latest" or max_age)):
        raise InvalidArgumentError("on_drop is a function, for a stage with overload='latest' or max_age")
