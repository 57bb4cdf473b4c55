"""`shm.share`, and how `multiprocessing` pickles what it returns."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from shm.arrays import empty
from shm.handover import marks
from shm.handover.receiving import receiver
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
    array = any_array.as_array(array)
    if not isinstance(array, np.ndarray):
        raise TypeError("only host arrays can be shared with another process; this one is on a GPU")
    if not receiver.hold_of(array := _in_shared_memory(array)):
        sender.prepare()
    return array.view(SharedArray)


def sweep() -> None:
    receiver.sweep(idle_seconds=0)
    sender.sweep()


def _in_shared_memory(array: np.ndarray) -> np.ndarray:
    place = host.locate(array)
    if place and (type(exports.table[place[0]]) is host.HostRegion or receiver.hold_of(array)):
        return array
    copy = empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


def _reduce(shared: SharedArray) -> Any:
    try:
        array = _in_shared_memory(np.asarray(shared))
    except TypeError:  # `astype` has made it of a type that shared memory does not hold.
        return np.asarray(shared).__reduce__()
    if not (array.size and (place := host.locate(array))):
        return array.__reduce__()
    if hold := receiver.hold_of(array):
        origin, mark = hold.region.origin, marks.add(hold.region.transit_fd, hold.ticket)
    else:
        origin, mark = sender.send(array, place[0])
    dtype = array.dtype.str if array.dtype.kind in "biuf" else array.dtype  # Text is faster to pickle.
    return _rebuild, (*origin, mark, place[1], array.nbytes, array.shape, dtype)


def _rebuild(name: str, number: int, mark: int, offset: int, nbytes: int, shape: Any, dtype: Any) -> Any:
    return np.ndarray(shape, dtype, receiver.receive(Origin(name, number), mark, offset, nbytes))


ForkingPickler.register(SharedArray, _reduce)
