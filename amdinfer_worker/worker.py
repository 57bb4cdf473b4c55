"""The classes that a worker's author derives from. Nothing here needs Triton."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from amdinfer_worker.settings import Settings
from shm.tensors.spec import Tensor

Arrays = Mapping[str, Any]
"""Arrays by tensor name: NumPy's, or CuPy's in a worker whose `device` is a GPU."""


class SequenceStep(NamedTuple):
    """A request's place in its sequence. The id 0 marks a row that belongs to none."""

    id: int | str
    start: bool
    end: bool


class Inputs(dict[str, Any]):
    """A request's arrays by name. They may be the caller's own memory: never write to them or keep them."""

    parameters: Mapping[str, Any] = MappingProxyType({})
    """The request's parameters."""
    sequences: tuple[SequenceStep, ...] = ()
    """With `sequence_batching`, one for each row, or just one if the model does not batch."""

    def with_arrays(self, arrays: Arrays) -> Inputs:
        """Other arrays, with the same parameters and sequences."""
        other = Inputs(arrays)
        other.parameters, other.sequences = self.parameters, self.sequences
        return other


@dataclass(frozen=True)
class Declaration:
    """The tensors of a model and how its requests may be merged.

    With `max_batch_size` above 0, every tensor's first axis is the batch, and rows must not affect one
    another: the rows of several requests may arrive in one call. `batch_delay` is how many seconds
    Triton may hold a request back to fill a batch.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    max_batch_size: int = 0
    batch_delay: float = 0.0
    takes_more_rows: bool = False
    """Whether `max_batch_size` bounds only merging, so that one request may have any number of rows."""
    exact_output_shapes: bool = True
    """False lets an output come back in another shape than the declared one, with the same rows."""


class BaseWorker:
    """What unary and streaming workers share. One instance is never entered by two threads."""

    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    max_batch_size: int = 0
    device: str = "cpu"
    """Where this worker wants its arrays: "cpu" for NumPy, "cuda:N" for CuPy. May be set in `__init__`."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()

    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        """Name the tensors. Override it when they depend on a model file or a parameter.

        Triton calls this in a process of its own before it makes any instance, so keep it light.
        """
        return Declaration(cls.inputs, cls.outputs, cls.max_batch_size)

    def close(self) -> None:
        """Release what `__init__` took."""


class Worker(BaseWorker, ABC):
    """A model that gives one answer to each request."""

    @abstractmethod
    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        """Return the outputs by name. `inputs` already agree with the declaration.

        `out` holds a writable array for each required output whose shape follows from the declaration
        and the inputs. Filling and returning those saves a copy; returning other arrays is as correct.
        Write every element: they do not start as zeros.
        """


class StreamingWorker(BaseWorker, ABC):
    """A model that gives any number of answers to each request."""

    @abstractmethod
    def stream(self, inputs: Inputs) -> Iterator[Arrays]:
        """Yield the answers. Concurrent requests take turns, and a cancelled one is closed."""
