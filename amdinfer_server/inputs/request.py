"""Decides which argument is for which input, and gives each the declared type and shape."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import shm
from amdinfer_client.admin import Signature, fit_shape
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.inputs import pretrained
from amdinfer_server.inputs.images import ImageReader
from amdinfer_server.inputs.values import ImageFile, read_bytes, read_value
from shm.tensors.any_array import as_type
from shm.tensors.spec import Tensor, describe

_BGR_BACKENDS = ("amdinfer_invertimage", "amdinfer_resnet50")

Arrays = dict[str, np.ndarray]


class Requests:
    """The requests that a command line stands for.

    `NAME=VALUE` goes into every request. If that leaves one input open, each other argument is a request
    of its own; if it leaves several, the others fill them in order.
    """

    def __init__(
        self,
        signature: Signature,
        arguments: Sequence[str],
        *,
        pixels: str | None = None,
        fit: str | None = None,
        bgr: bool = False,
        raw: bool = False,
    ) -> None:
        self._signature = signature = pretrained.narrowed(signature, arguments)
        self._raw = raw
        self._images = ImageReader(pixels, fit, bgr or signature.backend in _BGR_BACKENDS)
        self._shared: Arrays = {}
        unnamed = []
        for argument in arguments:
            name, _, value = argument.partition("=")
            if self._is_named(argument):
                tensor = self._input(name, argument)
                self._put(self._shared, tensor, self._read_for(tensor, value), value)
            else:
                unnamed.append(argument)
        is_batch = len(open_inputs(signature, self._shared)) <= 1
        self.groups = [[argument] for argument in unnamed] if unnamed and is_batch else [unnamed]
        """The unnamed arguments of each request."""

    def read(self, group: Sequence[str]) -> Arrays:
        arrays = dict(self._shared)
        for argument in group:
            tensor = next(iter(open_inputs(self._signature, arrays)), None)
            # Among several inputs, a text that comes first does not swallow the JSON for them all.
            is_for_several = len(open_inputs(self._signature, arrays)) > len(group) and not self._raw
            value = self._read_for(None if is_for_several and _names_inputs(argument) else tensor, argument)
            if isinstance(value, dict):
                for name, part in self._by_name(value, arrays, argument).items():
                    self._put(arrays, self._input(name, argument), part, argument)
            elif tensor is None:
                raise InvalidRequest(f"no input is left for {brief(argument)}; {self._expected()}")
            else:
                self._put(arrays, tensor, value, argument)
        return arrays

    def _read_for(self, tensor: Tensor | None, argument: str) -> Any:
        """A text input takes the words themselves, such as a path on the server; @FILE reads a file."""
        if tensor is None or not _takes_text(tensor):
            return read_value(argument)
        if pretrained.takes_a_file(self._signature, tensor):
            return read_bytes(argument.removeprefix("@"))
        if argument != "-" and not argument.startswith("@"):
            return os.fsencode(argument)
        return (read_bytes if self._raw else read_value)(argument.removeprefix("@"))

    def _is_named(self, argument: str) -> bool:
        """A path, JSON or text may hold an equals sign too."""
        name, equals, _ = argument.partition("=")
        if not equals or os.path.exists(argument) or name.lstrip().startswith(("[", "{", '"')):
            return False
        if any(tensor.name.lower() == name.strip().lower() for tensor in self._signature.inputs):
            return True
        return "/" not in name and not any(map(_takes_text, open_inputs(self._signature, {})))

    def _by_name(self, found: dict[str, Any], taken: Arrays, source: str) -> Mapping[str, Any]:
        listed = found.get("inputs")
        if isinstance(listed, list) and listed and all(isinstance(entry, dict) for entry in listed):
            return dict(_v2_tensor(entry, source) for entry in listed)
        if list(found) == [f"arr_{index}" for index in range(len(found))]:  # numpy.savez with no names.
            names = [tensor.name for tensor in open_inputs(self._signature, taken)]
            if len(found) <= len(names):
                return dict(zip(names, found.values(), strict=False))
        return found

    def _input(self, name: str, source: str) -> Tensor:
        inputs = self._signature.inputs
        matches = [tensor for tensor in inputs if tensor.name == name] or [
            tensor for tensor in inputs if tensor.name.lower() == name.strip().lower()
        ]
        if len(matches) != 1:
            raise InvalidRequest(f"{brief(source)}: there is no input {name!r}; {self._expected()}")
        return matches[0]

    def _put(self, arrays: Arrays, tensor: Tensor, value: Any, source: str) -> None:
        if tensor.name in arrays:
            raise InvalidRequest(f"the input '{tensor.name}' is given twice")
        if isinstance(value, ImageFile) and _takes_text(tensor):
            value = base64.b64encode(value.path.read_bytes())
        elif isinstance(value, ImageFile):
            value = self._images.read(value.path, tensor)
        try:
            array = as_type(value, tensor)
            if array.dtype.hasobject:  # `infer --json` writes a byte that is not UTF-8 as a surrogate.
                array = np.array([*map(_encoded, array.flat)], object).reshape(array.shape)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{brief(source)} cannot be the input {tensor}: {error}") from None
        fit = fit_shape(
            array.shape, tensor.dims, batched=self._signature.max_batch_size > 0, any_layout=False
        )
        if fit is None:
            raise InvalidRequest(
                f"{brief(source)} has the shape {list(array.shape)}, but the input is {tensor}"
            )
        arrays[tensor.name] = array.reshape(fit.shape)

    def _expected(self) -> str:
        return f"'{self._signature.name}' takes {describe(self._signature.inputs)}"


def open_inputs(signature: Signature, taken: Mapping[str, Any]) -> list[Tensor]:
    """The required inputs that have no value yet. Where all are optional, they are alternatives."""
    if required := [tensor for tensor in signature.inputs if not tensor.optional]:
        return [tensor for tensor in required if tensor.name not in taken]
    return [] if taken else list(signature.inputs[:1])


def in_shared_memory(array: np.ndarray) -> np.ndarray:
    if array.dtype.hasobject:
        return array
    copy: np.ndarray = shm.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def brief(argument: str) -> str:
    """Long JSON is cut short; a path is not."""
    is_long_json = (
        len(argument) > 60 and ("[" in argument or "{" in argument) and not os.path.exists(argument)
    )
    return f"{argument[:57]}..." if is_long_json else argument


def _encoded(item: str | bytes) -> bytes:
    return item.encode(errors="surrogateescape") if isinstance(item, str) else item


def _names_inputs(argument: str) -> bool:
    is_file = argument.lower().endswith((".json", ".npz")) and os.path.isfile(argument)
    return is_file or argument.lstrip().startswith("{")


def _v2_tensor(entry: dict[str, Any], source: str) -> tuple[str, Any]:
    """One entry of the body of a KServe v2 request."""
    try:
        data = np.array(entry["data"], object)
        return str(entry["name"]), data.reshape(entry.get("shape", data.shape)).tolist()
    except (KeyError, TypeError, ValueError):
        raise InvalidRequest(
            f'{brief(source)}: each of "inputs" needs a "name", and "data" that fills its "shape"'
        ) from None


def _takes_text(tensor: Tensor) -> bool:
    return tensor.is_text or tensor.dtype.hasobject
