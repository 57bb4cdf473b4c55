"""Queues of the caller's memory, one for each anchor. A run takes one entry from each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from model_runtime._core.arrays import Array, as_array
from model_runtime._core.contract import Contract
from model_runtime._session.ports import Port
from model_runtime._session.ring_buffer import InputData, OutputData, RingBuffer
from model_runtime.popef import Anchor

_Entry = TypeVar("_Entry", InputData, OutputData)


class _QueuePort(Port, Generic[_Entry]):
    def __init__(self, anchor: Anchor, ring: RingBuffer[_Entry]) -> None:
        self.anchor = anchor
        self.ring: RingBuffer[_Entry] = ring
        self.entry: _Entry | None = None
        self.waiting_for = 0
        """While a run waits here, how many entries the ring must have received to let it go on."""

    def open(self) -> None:
        with self.ring._changed:
            self.waiting_for = self.ring._written + (not self.ring.readAvailable())
        try:
            self.entry = self.ring.readLock()
        finally:
            self.waiting_for = 0

    def abandon(self) -> None:
        self.entry = None
        self.ring.readReset()

    def start(self) -> Any:
        assert self.entry is not None
        return None if self.entry.data is None else as_array(self.entry.data, self.entry.data_size or None)

    def release(self) -> None:
        with self.ring._changed:
            if self.ring._reading:  # unless the ring was reset during the run
                self.ring.readComplete()


class _InputPort(_QueuePort[InputData]):
    def start(self) -> Any:
        if self.entry and self.entry.readStartCallback:
            self.entry.readStartCallback()
        return super().start()

    def finish(self, output: Array | None) -> None:
        entry, self.entry = self.entry, None
        if entry and entry.readCompleteCallback:
            entry.readCompleteCallback()


class _OutputPort(_QueuePort[OutputData]):
    def finish(self, output: Array | None) -> None:
        entry, self.entry = self.entry, None
        if entry and entry.writeCompleteCallback and output is not None:
            entry.writeCompleteCallback()


class InputQueue:
    def __init__(self, anchor: Anchor, ring: RingBuffer[InputData], contract: Contract) -> None:
        self._port, self._contract = _InputPort(anchor, ring), contract

    def enqueue(
        self,
        input: Any,
        read_start_callback: Callable[[], None] | None = None,
        read_complete_callback: Callable[[], None] | None = None,
    ) -> None:
        """Add one run's input, without copying it. Waits while the queue is full.

        The callbacks are called on the thread that runs the program: before the run, and after it even
        if it failed. From then on the memory may be used again.
        """
        array = self._contract.check_input(self._port.anchor.name(), input)
        self._port.ring.write(InputData(array, array.nbytes, read_start_callback, read_complete_callback))

    def __repr__(self) -> str:
        return f"<{self._port.ring.getState('InputQueue')}>"


class OutputQueue:
    def __init__(self, anchor: Anchor, ring: RingBuffer[OutputData], contract: Contract) -> None:
        self._port, self._contract = _OutputPort(anchor, ring), contract

    def enqueue(self, output: Any, write_complete_callback: Callable[[], None] | None = None) -> None:
        """Add memory for one run's output. Waits while the queue is full.

        The callback is called once the output is there, and not if the run fails.
        """
        self._contract.check_output(self._port.anchor.name(), output)
        array = as_array(output)
        self._port.ring.write(OutputData(array, array.nbytes, write_complete_callback))

    def __repr__(self) -> str:
        return f"<{self._port.ring.getState('OutputQueue')}>"


class QueueManager:
    """The queues of a session, which `Session.createQueueManager` makes."""

    def __init__(self, inputs: dict[str, InputQueue], outputs: dict[str, OutputQueue]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._ports: list[_QueuePort[Any]] = [queue._port for queue in inputs.values()]
        self._ports += [queue._port for queue in outputs.values()]

    def inputQueue(self, name: str) -> InputQueue:
        if name not in self.inputs:
            raise KeyError(f"there is no input queue '{name}'; there are {list(self.inputs)}")
        return self.inputs[name]

    def outputQueue(self, name: str) -> OutputQueue:
        if name not in self.outputs:
            raise KeyError(f"there is no output queue '{name}'; there are {list(self.outputs)}")
        return self.outputs[name]

    def flushAll(self) -> None:
        """Complete every run that is partly queued or is waiting, with zeros in and outputs dropped."""
        for programs in {tuple(port.anchor.programs()) for port in self._ports}:
            ports = [port for port in self._ports if tuple(port.anchor.programs()) == programs]
            total = max(max(port.ring._written, port.waiting_for) for port in ports)
            for port in ports:
                port.ring._pad(total)

    def disconnectAll(self) -> None:
        """Make every `enqueue` and every run, waiting or later, raise StateError, until `resetAll`."""
        for port in self._ports:
            port.ring.invalidate()

    def resetAll(self) -> None:
        """Discard what is queued, without calling its callbacks, and connect the queues again."""
        self.disconnectAll()  # A run that holds some of the old entries must not go on with new ones.
        for port in self._ports:
            port.ring.reset()

    def __repr__(self) -> str:
        return f"QueueManager(inputs={list(self.inputs)}, outputs={list(self.outputs)})"
