"""`shm.share`, and how `multiprocessing` pickles what it returns."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from shm.arrays import empty
from shm.handover import marks
from shm.handover.receiving import Hold, receiver
from shm.handover.sending import Origin, sender
from shm.memory import exports, host
from shm.tensors import any_array


class SharedArray(np.ndarray):
    """An ordinary array to all but `multiprocessing`, which sends its pages and not their contents."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array if array.ndim or array is self else array[()]


def share(array: Any) -> np.ndarray:
    """A view that arrives as the same pages when a `multiprocessing` queue, pipe or pool carries it.

    An array that is not contiguous in shared memory is copied there first. Plain `pickle` gives a copy.
    """
    if type(array) is not np.ndarray and not isinstance(array := any_array.as_array(array), np.ndarray):
        raise TypeError("only host arrays can be shared with another process; this one is on a GPU")
    array, _, hold = _in_shared_memory(array)
    if hold is None:
        sender.prepare()
    return array.view(SharedArray)


def sweep() -> None:
    receiver.sweep(idle_seconds=0)
    sender.sweep()


def _in_shared_memory(array: np.ndarray) -> tuple[np.ndarray, tuple[int, int] | None, Hold | None]:
    """The array or a copy, its region and offset, and its hold if it came from another process."""
    if place := host.locate(array):
        if type(exports.table[place[0]]) is host.HostRegion:
            return array, place, None
        if hold := receiver.hold_of(array):
            return array, place, hold
    copy = empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy, host.locate(copy), None


def _reduce(shared: SharedArray) -> Any:
    try:
        array, place, hold = _in_shared_memory(np.asarray(shared))
    except TypeError:  # `astype` has made it of a type that shared memory does not hold.
        return np.asarray(shared).__reduce__()
    if not (array.size and place):
        return array.__reduce__()
    if hold:
        origin, mark = hold.region.origin, marks.add(hold.region.transit_fd, hold.ticket)
    else:
        origin, mark = sender.send(array, place[0])
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype  # Text is faster to pickle.
    return _rebuild, (origin, mark, place[1], array.nbytes, array.shape, dtype)


def _rebuild(origin: Origin, mark: int, offset: int, nbytes: int, shape: Any, dtype: Any) -> Any:
    return np.ndarray(shape, dtype, receiver.receive(origin, mark, offset, nbytes))


ForkingPickler.register(SharedArray, _reduce)
