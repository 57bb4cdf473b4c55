"""Reads the tensors and instances of a Triton model config, given as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shm.limits import ANY_ROWS
from shm.protocol.reserved import HIDDEN_TENSORS
from shm.tensors import dtypes
from shm.tensors.spec import Tensor

CACHE_REFUSAL = (
    "Triton's response cache ignores a request's parameters, so it would answer one request with another's "
    "result; send the values as tensors, or remove response_cache from the config"
)


def config_tensors(
    config: Mapping[str, Any], key: str, reshaped: bool, hidden: bool = False
) -> tuple[Tensor, ...]:
    """The "input" or "output" tensors with their batch axis: as the model sees them, or as the wire does."""
    batch = [-1] if config.get("max_batch_size") else []
    tensors = []
    for entry in config.get(key, ()):
        if entry["name"] in HIDDEN_TENSORS and not hidden:
            continue
        dims = entry["reshape"].get("shape", []) if reshaped and "reshape" in entry else entry.get("dims", [])
        shape = [*batch, *map(int, dims)]
        tensors.append(Tensor(entry["name"], _dtype(entry), shape, optional=entry.get("optional", False)))
    return tuple(tensors)


def usual_rows(config: Mapping[str, Any]) -> int:
    """The most rows to merge into one call, or to cut a long input into. 0 if the model does not batch."""
    limit = int(config.get("max_batch_size", 0))
    preferred = config.get("dynamic_batching", {}).get("preferred_batch_size")
    return max(map(int, preferred)) if preferred and limit == ANY_ROWS else limit


def instance_count(config: Mapping[str, Any]) -> int:
    groups = [group for group in config.get("instance_group", ()) if not group.get("passive")]
    return sum(group.get("count", 1) * max(len(group.get("gpus", ())), 1) for group in groups) or 1


def has_cache(config: Mapping[str, Any]) -> bool:
    return bool(config.get("response_cache", {}).get("enable"))


def scheduler_feature(config: Mapping[str, Any]) -> str:
    """The first field that asks for what only Triton's scheduler does, or ""."""
    batching = config.get("dynamic_batching", {})
    policies = [batching.get("default_queue_policy", {}), *batching.get("priority_queue_policy", {}).values()]
    asked = {
        "response_cache": has_cache(config),
        "priority_levels": int(batching.get("priority_levels", 0)),
        "queue policy": any(value not in (0, "0", "REJECT") for each in policies for value in each.values()),
        "rate_limiter": any("rate_limiter" in group for group in config.get("instance_group", ())),
    }
    return next(filter(asked.get, asked), "")


def config_type(dtype: np.dtype) -> str:
    return "TYPE_STRING" if dtype.hasobject else f"TYPE_{dtypes.name_of(dtypes.supported(dtype))}"


def _dtype(entry: Mapping[str, Any]) -> np.dtype:
    name = entry.get("data_type", "TYPE_INVALID").removeprefix("TYPE_")
    try:
        return dtypes.from_name("BYTES" if name == "STRING" else name)
    except KeyError:
        raise TypeError(f"tensor '{entry['name']}' has the type {name}, which this release lacks") from None
