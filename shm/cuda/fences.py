"""Events that make a worker's stream wait for the caller's, while neither process does."""

from __future__ import annotations

from collections import defaultdict

from shm.cuda.driver import checked, cupy, driver, gpu_uuids, handle_bytes, on_gpu
from shm.memory import exports
from shm.protocol.handshake import Kind, Notice


class _Event:
    def __init__(self, device: int) -> None:
        with on_gpu(device):
            self.event = cupy.cuda.Event(disable_timing=True, interprocess=True)
            handle = handle_bytes(checked(driver.cuIpcGetEventHandle(self.event.ptr), "share an event"))
        self.id = exports.add(self)
        self._notice = Notice(Kind.CUDA_EVENT, self.id, 0, gpu_uuids()[device] + handle)

    def notice(self) -> Notice:
        return self._notice


class Fence:
    """A recorded event, which is not recorded again for as long as this object lives."""

    def __init__(self, event: _Event, spare: list[_Event]) -> None:
        self.id = event.id
        self._event = event
        self._spare = spare

    def __del__(self) -> None:
        self._spare.append(self._event)


_spare: defaultdict[int, list[_Event]] = defaultdict(list)


def after_queued_work(device: int) -> Fence | None:
    """A fence behind all that is on the current stream, or None if that is idle."""
    stream = cupy.cuda.get_current_stream(device)
    with cupy.cuda.Device(device):
        if stream.done:
            return None
        spare = _spare[device]
        try:
            event = spare.pop()
        except IndexError:
            event = _Event(device)
        stream.record(event.event)
    return Fence(event, spare)
