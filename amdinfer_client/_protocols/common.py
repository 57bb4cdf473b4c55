"""What HTTP and gRPC have in common: addresses, raw tensors and the meaning of a status."""

from __future__ import annotations

import errno
import operator
import os
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import wording
from amdinfer_client._protocols.base import API_KEY_VARIABLE, SharedTensor
from shm import limits
from shm.protocol.frames import Status
from shm.protocol.verdicts import split_status
from shm.tensors import dtypes, strings

_TLS_SCHEMES = ("https", "wss", "grpcs")
_PLAIN_SCHEMES = ("http", "ws", "grpc")
_OVERLOADED = "the model is overloaded; send less at once, or add instances"

GARBLED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error)
"""What reading an answer raises if it has the wrong form."""


class Address(NamedTuple):
    host: str
    port: int
    tls: bool
    prefix: str
    unix_path: str = ""

    @property
    def authority(self) -> str:
        if self.unix_path:
            return f"unix:{self.unix_path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """Read "host:port", with or without a scheme and a path, or "unix:PATH"."""
    if text.startswith("unix:") and "/" in text and "\0" not in text:
        return Address("localhost", 0, False, "", text.removeprefix("unix:"))
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        tls = url.scheme in _TLS_SCHEMES
        if not url.hostname or url.username or not (tls or url.scheme in _PLAIN_SCHEMES):
            raise ValueError("no host, a user name, or an unknown scheme")
        host = url.hostname.encode("idna").decode()
        if re.search(r"[^\x21-\x7e]", host + url.path):
            raise ValueError("a space or an unquoted character")
        host.encode("idna")  # The resolver does this again, and the first time may have left an empty label.
        return Address(host, url.port or (443 if tls else 80), tls, url.path.rstrip("/"))
    except ValueError as error:
        raise errors.InvalidArgumentError(
            f"{text!r} is not a server address ({error}); write it like 'localhost:8000' or 'https://host'"
        ) from None


def triton_type(dtype: np.dtype | None) -> str:
    return dtypes.name_of(dtype)  # type: ignore[arg-type]


def numpy_type(name: str) -> np.dtype:
    try:
        return dtypes.from_name(name)
    except KeyError:
        raise errors.BadStatus(f"the answer has the type {name}, which this release lacks") from None


def raw_bytes(array: np.ndarray) -> bytes | memoryview:
    """A contiguous array as Triton lays it out, with no copy unless it is tiny or BYTES."""
    if array.dtype.hasobject:
        return strings.joined(item.encode() if isinstance(item, str) else bytes(item) for item in array.flat)
    return array.tobytes() if array.nbytes <= 4096 else array.reshape(-1).view(np.uint8).data


def from_raw(datatype: str, shape: Sequence[int], raw: np.ndarray) -> np.ndarray:
    """The tensor in `raw`, a writable uint8 array."""
    dtype = numpy_type(datatype)
    if min(shape, default=0) < 0:
        raise ValueError(f"{list(shape)} is not a shape")
    if dtype.hasobject:
        from tritonclient.utils import deserialize_bytes_tensor

        return deserialize_bytes_tensor(raw.data).reshape(shape)
    array = raw.view(dtype).reshape(shape)
    return array if array.flags.aligned else array.copy()


def placed(place: SharedTensor, datatype: str, shape: Sequence[int]) -> SharedTensor:
    """An output that went to shared memory."""
    if min(map(operator.index, shape), default=0) < 0:
        raise ValueError(f"{list(shape)} is not a shape")
    return place._replace(dtype=numpy_type(datatype), shape=tuple(shape))


def shared_parameters(tensor: SharedTensor) -> dict[str, Any]:
    return {
        "shared_memory_region": tensor.region,
        "shared_memory_offset": tensor.offset,
        "shared_memory_byte_size": tensor.nbytes,
    }


def output_parameters(asked: SharedTensor | int | None) -> dict[str, Any]:
    if isinstance(asked, SharedTensor):
        return shared_parameters(asked)
    return {"classification": asked} if asked else {}


def check_wire_size(nbytes: int) -> None:
    if nbytes > limits.MAX_WIRE_BYTES:
        raise errors.RequestRejectedError(
            f"the request is {nbytes:,} bytes and the wire carries {limits.MAX_WIRE_BYTES:,}; "
            "split it, or call a server on this host by reference"
        )


def unreachable(address: str, cause: object, may_have_run: bool) -> errors.ConnectionError:
    verb = "lost the connection to" if may_have_run else "cannot connect to"
    out_of_files = os.strerror(errno.EMFILE) in str(cause)
    remedy = "Raise this process's `ulimit -n`" if out_of_files else "Check that the server is running there"
    error = errors.ConnectionError(f"{verb} {address}: {cause}. {remedy}.")
    error.may_have_run = may_have_run
    return error


def timed_out(address: str, timeout: float | None) -> errors.TimeoutError:
    return errors.TimeoutError(f"no answer from {address} within {timeout} s; pass a longer timeout")


def status_error(status: str, message: str) -> errors.BadStatus:
    """Our error for one of Triton's. `status` is the gRPC name of its code."""
    verdict, message = split_status(message)
    if verdict == Status.OVERLOADED:
        return errors.BadStatus(f"{message}: {_OVERLOADED}")
    if verdict:
        error = (errors.RequestRejectedError if verdict == Status.REJECTED else errors.BadStatus)(message)
        error._verdict = verdict
        return error
    error = _tritons_error(status, message)
    error._tritons_words = message
    return error


def _tritons_error(status: str, message: str) -> errors.BadStatus:
    if wording.QUEUE_FULL.match(message):
        return errors.BadStatus(f"{message}: {_OVERLOADED}")
    if wording.UNKNOWN_MODEL.match(message):
        return errors.ModelNotFoundError(message)
    if wording.STUB_DIED.match(message):
        return errors.ConnectionError(f"the worker's process died: {message}")
    if wording.NOT_SERVING.match(message):
        error = errors.ConnectionError("the server is starting or shutting down")
        error.may_have_run = False
        return error
    if wording.RESTRICTED.match(message):
        return errors.BadStatus(
            f"{message}. If it needs an API key, pass api_key= or set {API_KEY_VARIABLE}."
        )
    if status in ("INVALID_ARGUMENT", "ALREADY_EXISTS", "NOT_FOUND"):
        return errors.RequestRejectedError(message)
    return errors.BadStatus(message)
