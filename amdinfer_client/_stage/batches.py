"""From a stage's items to requests of the right size, and from their results back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

import shm
from amdinfer_client import _errors as errors
from amdinfer_client._routing import Result, Signature
from amdinfer_client._routing.inputs import as_array, as_arrays
from amdinfer_client._stage.items import Arrays, Job, Work
from shm.caches import keep
from shm.limits import INLINE_BYTES, MAX_TENSOR_BYTES
from shm.memory import host
from shm.tensors.contract import Mismatch
from shm.tensors.dtypes import TRITON_NAMES
from shm.tensors.model_config import usual_rows

_ndarray, _locate = np.ndarray, host.locate
_MOST_GATHERED = 1 << 16
_FIRST_INPUT = 4
"""In a rider."""


@dataclass(slots=True)
class Form:
    """All that items with the same names, types and shapes have in common."""

    is_record: bool
    """Whether they lack the batch axis, and so their results too."""
    rows: int
    kind: Hashable
    """Items of one kind can share a request. None if they go alone."""
    device: int | None
    is_request: bool
    """Whether such an item can be sent as it is."""


class Share(Result):
    """An item's rows of a gathered result. With slots, one is made in a third of the time."""

    __slots__ = ("_born", "context", "index", "reason", "source", "transport", "version")
    _born: float


class Batcher:
    def __init__(
        self,
        batch_size: int | None,
        gathers: bool,
        input_names: Mapping[str, str],
        output_names: Mapping[str, str],
        count_copy: Callable[[], object],
    ) -> None:
        self.limit = batch_size or 0
        """The most rows in a request, or 0 for no limit."""
        self._batch_size = batch_size
        self._gathers = gathers
        self._input_names = input_names
        self._output_names = output_names
        self.renames_outputs = bool(output_names)
        self._count_copy = count_copy
        self._signature: Signature | None = None
        self._forms: dict[tuple[Any, ...], Form] = {}

    def learn(self, signature: Signature) -> None:
        if signature is not self._signature:
            wanted = self._batch_size or usual_rows(signature.config)
            self.limit = min(wanted, signature.max_batch_size or wanted)
            if self._gathers:
                self.limit = min(self.limit, _MOST_GATHERED)
            self._forms, self._signature = {}, signature

    def prepare(self, work: Work, given: Any, signature: Signature) -> None:
        if signature is not self._signature:
            self.learn(signature)
        if self._input_names or type(given) is not dict:
            given = as_arrays(_renamed(given, self._input_names), signature)
        arrays = {}
        key: tuple[Any, ...] = ()
        for name, array in given.items():
            if type(array) is not _ndarray or array.dtype not in TRITON_NAMES:
                array = as_array(name, array, signature)
            if type(array) is not _ndarray:
                key += (array.device.id,)
            elif array.base is None or not _locate(array):
                # The producer may fill this array again while the request is still on its way.
                array = array.copy() if array.nbytes <= INLINE_BYTES else self._shared_copy(array)
            key += name, array.dtype, array.shape
            arrays[name] = array
        work.inputs = arrays
        work.form = form = self._forms.get(key) or keep(self._forms, key, self._new_form(arrays, signature))
        if self._gathers and form.rows > 1:
            work.weight = min(form.rows, self.limit)

    def alone(self, work: Work) -> list[Job]:
        arrays, limit = work.inputs, self.limit
        if work.form.is_record:
            return [Job([work], {name: array[None] for name, array in arrays.items()})]
        if not 0 < limit < work.form.rows or work.sequence:
            return [work]
        starts = range(0, work.form.rows, limit)
        work.parts, work.unanswered = [None] * len(starts), len(starts)
        return [
            Job([work], {name: array[start : start + limit] for name, array in arrays.items()}, part)
            for part, start in enumerate(starts)
        ]

    def together(self, works: list[Work]) -> list[Job]:
        """One request for items of one kind."""
        if len(works) == 1 and not works[0].riders:
            return self.alone(works[0])
        inputs = {
            name: self._joined([_rows(work, name) for work in works], array.nbytes <= INLINE_BYTES)
            for name, array in works[0].inputs.items()
        }
        return [Job(works, inputs)]

    def own_result(self, work: Work, result: Result) -> Result:
        """The result of an item that went alone."""
        if work.form.is_record:
            for name, array in result.items():
                if array.shape[:1] == (1,):
                    result[name] = array[0]
        return self._named(result) if self._output_names else result

    def joined_result(self, parts: list[Result]) -> Result:
        first = parts[0]
        if len(versions := {part.version for part in parts}) > 1:
            raise errors.BadStatus(
                f"the model changed while this item's parts ran, and versions {sorted(versions)} answered; "
                "send it again"
            )
        for name in first:
            try:
                first[name] = self._joined([part[name] for part in parts])
            except (KeyError, ValueError) as error:
                raise errors.BadStatus(f"the parts of output '{name}' cannot be joined: {error}") from None
        return self._named(first)

    def shares(self, works: list[Work], whole: Result) -> list[Result]:
        """Each item's rows of a gathered request's result, as views. Sets the works' `later_results`."""
        rows = sum([work.weight for work in works])
        for name, array in self._named(whole).items():
            if array.shape[:1] != (rows,):
                raise errors.BadStatus(
                    f"output '{name}' is {list(array.shape)} for {rows} rows, so it cannot be split among "
                    "their items; leave max_delay out for this model"
                )
        firsts, start = [], 0
        for work in works:
            every = [(work.context, work.source, work.since, work.born), *work.riders]
            shape = (len(every),) if work.form.is_record else (len(every), work.form.rows)
            end = start + work.weight
            columns = [(name, iter(a[start:end].reshape(shape + a.shape[1:]))) for name, a in whole.items()]
            work.later_results = results = _shares(whole, columns, every, work.index)
            firsts.append(next(results))
            start = end
        return firsts

    def _named(self, result: Result) -> Result:
        if names := self._output_names:
            outputs = {names.get(name, name): array for name, array in result.items()}
            if len(outputs) < len(result):
                raise errors.InvalidArgumentError(f"output_names gives two of {list(result)} the same name")
            result.clear()
            result.update(outputs)
        return result

    def _new_form(self, arrays: Arrays, signature: Signature) -> Form:
        if self._gathers and not self.limit:
            raise errors.InvalidArgumentError(
                f"max_delay needs a batch_size, as model '{signature.name}' has no max_batch_size"
            )
        device = next((array.device.id for array in arrays.values() if type(array) is not _ndarray), None)
        is_record = self._is_record(arrays, signature)
        shapes = {name: (1,) * is_record + array.shape for name, array in arrays.items()}
        rows = max((shape[0] for shape in shapes.values() if shape), default=0)
        is_even = all(shape[:1] == (rows,) for shape in shapes.values())
        if 0 < self.limit < rows and not is_even:
            firsts = {name: shape[:1] for name, shape in shapes.items()}
            raise errors.RequestRejectedError(
                f"a batch can be split only if its inputs have equal rows: {firsts}"
            )
        kind = None
        if self._gathers and is_even and 0 < rows < self.limit:
            given = [(name, arrays[name].dtype, shape) for name, shape in shapes.items()]
            # A misfit goes alone: the router explains, or finds that the model has changed.
            with suppress(Mismatch):
                signature.contract.plan(given)
                kind = frozenset((name, dtype, shape[1:], is_record, device) for name, dtype, shape in given)
        return Form(is_record, rows, kind, device, not (is_record or 0 < self.limit < rows))

    def _is_record(self, arrays: Arrays, signature: Signature) -> bool:
        declared = {tensor.name: tensor.dims for tensor in signature.inputs}
        for name, array in arrays.items():
            dims = declared.get(name, ())
            has_batch_axis = self.limit or (len(dims) > 1 and dims[0] == 1)
            in_config = signature.wire_dims.get(("input", name), dims)
            if not has_batch_axis or array.ndim != len(dims) - 1 or array.ndim == len(in_config):
                return False
        return bool(arrays)

    def _joined(self, parts: list[Any], is_small: bool = False) -> Any:
        """A large array lies in shared memory, so that it goes on with no second copy."""
        first, out = parts[0], None
        if len(parts) == 1:
            return first
        if first.nbytes > INLINE_BYTES and not is_small:
            self._count_copy()
        if type(first) is _ndarray and first.ndim and first.nbytes * len(parts) > INLINE_BYTES:
            out = _shared((sum(map(len, parts)), *first.shape[1:]), first.dtype)
        return np.concatenate(parts, out=out)  # NumPy hands CuPy's arrays to CuPy.

    def _shared_copy(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes > MAX_TENSOR_BYTES:
            raise errors.RequestRejectedError(
                f"an input is {array.nbytes:,} bytes; the limit is {MAX_TENSOR_BYTES:,}"
            )
        self._count_copy()
        shared = _shared(array.shape, array.dtype)
        np.copyto(shared, array)
        return shared


def _shares(
    whole: Result, columns: list[tuple[str, Iterator[Any]]], riders: list[Any], first: int
) -> Iterator[Result]:
    """Each is made when it is taken. Hundreds alive at once would set off the garbage collector."""
    transport, reason, version = whole.transport, whole.reason, whole.version
    for index, rider in enumerate(riders, first):
        share = Share()
        for name, column in columns:
            share[name] = next(column)
        share.transport, share.reason, share.version = transport, reason, version
        share.index, share.context, share.source = index, rider[0], rider[1]
        share._born = rider[3]
        yield share


def _rows(work: Work, name: str) -> Any:
    """One input of an item and its riders, with a batch axis."""
    array = work.inputs[name][None] if work.form.is_record else work.inputs[name]
    if not work.riders:
        return array
    place = _FIRST_INPUT + list(work.inputs).index(name)
    data = b"".join([array.tobytes(), *[rider[place] for rider in work.riders]])
    return np.frombuffer(data, array.dtype).reshape(work.weight, *array.shape[1:])


def dismount(work: Work) -> list[Work]:
    """Make each rider a work of its own, so that it can fail alone."""
    riders, work.riders, work.weight = work.riders, (), work.form.rows
    works = []
    for index, rider in enumerate(riders, work.index + 1):
        works.append(own := copy(work))
        own.index, (own.context, own.source, own.since, own.born) = index, rider[:_FIRST_INPUT]
        own.inputs = {
            name: np.frombuffer(data, like.dtype).reshape(like.shape)
            for (name, like), data in zip(work.inputs.items(), rider[_FIRST_INPUT:], strict=True)
        }
    return works


def _shared(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        return shm.empty(shape, dtype)
    except TypeError:  # Strings, or a type that the model will refuse.
        return np.empty(shape, dtype)


def _renamed(given: Any, names: Mapping[str, str]) -> Any:
    if not (names and isinstance(given, Mapping)):
        return given
    renamed = {names.get(name, name): value for name, value in given.items()}
    if len(renamed) < len(given):
        raise errors.RequestRejectedError(f"input_names gives two of {list(given)} the same name")
    return renamed
