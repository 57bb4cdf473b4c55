"""A model as one step of a pipeline."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, overload

import shm
from amdinfer_client._client import Client
from amdinfer_client._clients import HttpClient
from amdinfer_client._errors import InvalidArgumentError
from amdinfer_client._limits import NOT_GIVEN, Timeout
from amdinfer_client._protocols.base import Parameters
from amdinfer_client._routing import Result
from amdinfer_client._routing.choosing import check_transport
from amdinfer_client._routing.inputs import checked_parameters
from amdinfer_client._routing.request import Patience
from amdinfer_client._stage import items as pieces
from amdinfer_client._stage.items import Item
from amdinfer_client._stage.pipeline import Pipeline, Ticket
from amdinfer_client._stage.sender import Sender
from amdinfer_client._stage.slots import Slot, Slots
from shm.tensors.spec import describe

Inputs = Mapping[str, Any]
MAX_IN_FLIGHT = 256
_RESENDS = 2
"""So that an item which itself kills the worker cannot do so for ever."""


class InferenceStage:
    """Runs a stream of inputs through `model`, on the best transport that the server allows.

    `client` is a client, an HTTP address, or a function that gives either. docs/streaming.md has the options.
    """

    def __init__(
        self,
        client: Client | str | Callable[[], Client | str],
        model: str,
        *,
        version: str = "",
        transport: str | None = None,
        max_in_flight: int = 8,
        timeout: Timeout = NOT_GIVEN,
        errors: Literal["raise", "yield"] = "raise",
        input_names: Mapping[str, str] | None = None,
        output_names: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        parameters: Parameters | None = None,
        resend: bool = False,
        reconnect: float = 30.0,
    ) -> None:
        if not 1 <= max_in_flight <= MAX_IN_FLIGHT:
            raise InvalidArgumentError(
                f"max_in_flight must be from 1 to {MAX_IN_FLIGHT}, not {max_in_flight}"
            )
        if errors not in ("raise", "yield"):
            raise InvalidArgumentError(f"errors must be 'raise' or 'yield', not {errors!r}")
        if batch_size is not None and batch_size < 1:
            raise InvalidArgumentError(f"batch_size must be at least 1, not {batch_size}")
        client = client() if callable(client) else client
        self._client = HttpClient(client) if isinstance(client, str) else client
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
        self._max_in_flight = max_in_flight
        self._yields_errors = errors == "yield"
        self._input_names = dict(input_names or {})
        self._output_names = dict(output_names or {})
        self._batch_size = batch_size
        self._slots = Slots(max_in_flight)

    @overload
    def map(self, items: Iterable[Inputs]) -> Generator[Any, None, None]: ...
    @overload
    def map(self, items: AsyncIterable[Inputs]) -> AsyncGenerator[Any, None]: ...
    def map(self, items: Any) -> Any:
        """Yield each item's `Result` in order. An async iterable gives an async generator.

        An item that fails has its exception raised or yielded at its place, with the position in `.index`.
        """
        if isinstance(items, AsyncIterable):
            return self.map_async(items)
        return self._run(_iterable(items), self._yields_errors)

    def map_async(self, items: Iterable[Inputs] | AsyncIterable[Inputs]) -> AsyncGenerator[Any, None]:
        """`map` for `async for`, over either kind of iterable."""
        from amdinfer_client._stage.asynchronous import run

        collect = partial(self._collect, yields_errors=self._yields_errors)
        return run(self._sender, self._open_item, collect, self._max_in_flight, _iterable(items))

    def __call__(self, batch: Inputs) -> dict[str, Any]:
        """Run one batch of columns, as Ray Data's `map_batches` does. Other columns pass through."""
        names = {tensor.name for tensor in self._sender.signature().inputs}
        inputs = {
            name: column for name, column in batch.items() if self._input_names.get(name, name) in names
        }
        (result,) = self._run([inputs or batch], yields_errors=False)
        return {**{name: column for name, column in batch.items() if name not in inputs}, **result}

    def borrow(self, shapes: Mapping[str, Sequence[int]] | None = None, *, device: str = "cpu") -> Slot:
        """Shareable input arrays to decode into. Waits while `max_in_flight` slots are out.

        `shapes` names the arrays. Without it they are all of the model's inputs, for one sample.
        """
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
        slot = self._slots.take(self._sender.timeout)
        for name, shape in shapes.items():
            slot[name] = shm.empty(shape, declared[name].dtype, device)
        return slot

    @property
    def free_slots(self) -> int:
        return self._slots.free

    def _run(self, items: Iterable[Inputs], yields_errors: bool) -> Generator[Any, None, None]:
        pipeline = Pipeline(self._sender, self._max_in_flight)
        window: deque[tuple[Item, Ticket | None]] = deque()
        source, source_error = enumerate(items), None
        try:
            while True:
                try:
                    item = self._open_item(*next(source))
                except StopIteration:
                    break
                except Exception as error:  # The producer's own. Those before it still get their results.
                    source_error = error
                    break
                for piece in item.pieces or (None,):
                    window.append((item, None if piece is None else pipeline.submit(piece)))
                    while window and (len(window) >= self._max_in_flight or _is_done(window[0][1])):
                        if (outcome := self._collect(*window.popleft(), yields_errors)) is not None:
                            yield outcome
            while window:
                if (outcome := self._collect(*window.popleft(), yields_errors)) is not None:
                    yield outcome
            if source_error:
                raise source_error
        finally:
            pipeline.close()
            for item, _ in window:
                item.release()

    def _open_item(self, index: int, given: Inputs) -> Item:
        item = Item(index, given)
        try:
            item.pieces = pieces.split(given, self._sender.signature(), self._input_names, self._batch_size)
        except Exception as error:
            item.error = error
        item.unanswered = len(item.pieces) or 1
        return item

    def _collect(self, item: Item, ticket: Any, yields_errors: bool) -> Result | Exception | None:
        """Wait for one piece. Returns the item's outcome if that was its last."""
        item.unanswered -= 1
        try:
            if ticket is not None:
                item.results.append(ticket.result())
            if not item.unanswered and item.error is None:
                item.release()
                return pieces.join(item.results, self._output_names)
        except Exception as error:
            item.error = item.error or error
        except BaseException:
            item.release()
            raise
        if item.unanswered or item.error is None:
            return None
        item.release()
        failure, item.error = item.error, None
        failure.index = item.index  # type: ignore[attr-defined]
        if yields_errors:
            return failure.with_traceback(None)  # Its frames would keep the item's memory.
        raise failure


def _is_done(ticket: Ticket | None) -> bool:
    return ticket is None or ticket.done()


def _iterable(items: Any) -> Any:
    if isinstance(items, Mapping):
        raise InvalidArgumentError("map takes an iterable of inputs; for one request, pass [inputs]")
    return items
