"""Many requests at once, with their responses in order."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

from amdinfer_client._client import Client
from amdinfer_client._compat.messages import InferenceRequest, InferenceResponse
from amdinfer_client._compat.requests import ImageInferenceRequest
from amdinfer_client._errors import InvalidArgumentError
from amdinfer_client._limits import NOT_GIVEN, Timeout


def inferAsyncOrdered(
    client: Client,
    model: str,
    requests: Iterable[InferenceRequest],
    version: str = "",
    *,
    timeout: Timeout = NOT_GIVEN,
) -> list[InferenceResponse]:
    """Send as many requests at once as the client's parallelism allows. `timeout` is for each."""
    requests = list(requests)
    send = partial(client.modelInfer, model, version=version, timeout=timeout)
    return client._threads.map(send, requests, len(requests))


def inferAsyncOrderedBatched(
    client: Client,
    model: str,
    requests: Iterable[InferenceRequest],
    batch_sizes: int,
    version: str = "",
    *,
    timeout: Timeout = NOT_GIVEN,
) -> list[InferenceResponse]:
    """Send the requests in waves of `batch_sizes`, each after the last has been answered."""
    requests, size = list(requests), _positive(batch_sizes, "batch_sizes")
    responses = []
    for start in range(0, len(requests), size):
        responses += inferAsyncOrdered(
            client, model, requests[start : start + size], version, timeout=timeout
        )
    return responses


def parallel_infer(
    client: Client, model: str, data: Iterable[Any], processes: int, *, timeout: Timeout = NOT_GIVEN
) -> list[InferenceResponse]:
    """Send an ImageInferenceRequest for each item of `data`, `processes` at a time, from threads."""

    def send(image: Any) -> InferenceResponse:
        return client.modelInfer(model, ImageInferenceRequest(image), timeout=timeout)

    return client._threads.map(send, data, _positive(processes, "processes"))


def _positive(count: int, name: str) -> int:
    if operator.index(count) < 1:
        raise InvalidArgumentError(f"{name} must be at least 1, not {count}")
    return count
