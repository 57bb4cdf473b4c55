"""Writes the Triton ensembles that make a chain, in which each step's outputs are the next one's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.workers import WORKER_PARAMETER

_BACKENDS = "amdinfer_backends"
"""Those of all steps in order, from which a client words a chain's answer as amdinfer would."""
_TEXT = "_text"


class Link(NamedTuple):
    """A loaded model, as one step of a chain."""

    step: str
    """The name that users know it by."""
    config: Any

    @classmethod
    def of(cls, step: str, config: Mapping[str, Any]) -> Link:
        message = model_config_pb2.ModelConfig()
        return cls(step, json_format.ParseDict(dict(config), message, ignore_unknown_fields=True))

    @property
    def is_chain(self) -> bool:
        return _BACKENDS in self.config.parameters


class Wiring(NamedTuple):
    """The tensors of the two steps that are in use."""

    inputs: Sequence[Any]
    given: Sequence[Any]
    taken: Sequence[Any]
    outputs: Sequence[Any]


def wire(first: Link, rest: Link) -> Wiring:
    """Pair the tensors by position, as amdinfer does, or say why the steps do not fit."""
    if first.config.model_transaction_policy.decoupled:
        raise InvalidRequest(f"the step '{first.step}' streams its answers, so it cannot have a 'next'")
    for as_text in (False, True):
        given = _in_form(first.config.output, as_text)
        gives_text = any(tensor.name.endswith(_TEXT) for tensor in given)
        offered = _in_form(rest.config.input, gives_text)
        taken, spare = offered[: len(given)], offered[len(given) :]
        if len(taken) == len(given) and all(tensor.optional for tensor in spare):
            pairs = zip(given, taken, strict=True)
            if all(_fits(output, first, tensor, rest) for output, tensor in pairs):
                # A worker that answers in the form of its input must be given the one that fits.
                has_one_form = len(given) == len(first.config.output)
                inputs = first.config.input if has_one_form else _in_form(first.config.input, as_text)
                return Wiring(inputs, given, taken, _in_form(rest.config.output, gives_text))
    raise InvalidRequest(
        f"the step '{first.step}' gives {_described(first.config.output, first)}, "
        f"but the step '{rest.step}' takes {_described(rest.config.input, rest)}"
    )


def chain_config(first: Link, rest: Link, rest_name: str, wiring: Wiring) -> str:
    """`first`, and then the model `rest_name`, which has the tensors of `rest`."""
    config = _ensemble(rest, min(first.config.max_batch_size, rest.config.max_batch_size))
    between = [f"amdinfer.{index}" for index in range(len(wiring.given))]
    names = [tensor.name for tensor in wiring.inputs]
    renamed = [tensor.name + "_out" * (tensor.name in names) for tensor in wiring.outputs]
    _declare(config, "input", names, wiring.inputs, first)
    _declare(config, "output", renamed, wiring.outputs, rest)
    _add_step(config, first.config.name, wiring.inputs, names, wiring.given, between)
    _add_step(config, rest_name, wiring.taken, between, wiring.outputs, renamed)
    own = rest.config.parameters
    later = own[_BACKENDS].string_value if rest.is_chain else rest.config.backend
    config.parameters[_BACKENDS].string_value = f"{first.config.backend},{later}"
    if WORKER_PARAMETER in own:
        config.parameters[WORKER_PARAMETER].string_value = own[WORKER_PARAMETER].string_value
    return str(text_format.MessageToString(config))


def wrap(last: Link, wiring: Wiring) -> tuple[str, Wiring]:
    """An ensemble of the last step alone: Triton's errors name ensembles, and never their steps."""
    config = _ensemble(last, last.config.max_batch_size)
    names = [f"amdinfer.in.{index}" for index in range(len(wiring.taken))]
    outputs = [tensor.name for tensor in wiring.outputs]
    _declare(config, "input", names, wiring.taken, last)
    _declare(config, "output", outputs, wiring.outputs, last)
    _add_step(config, last.config.name, wiring.taken, names, wiring.outputs, outputs)
    return str(text_format.MessageToString(config)), wiring._replace(taken=config.input)


def _ensemble(last: Link, max_batch_size: int) -> Any:
    config = model_config_pb2.ModelConfig(platform="ensemble", max_batch_size=max_batch_size)
    if last.config.model_transaction_policy.decoupled:
        config.model_transaction_policy.decoupled = True
    return config


def _declare(config: Any, side: str, names: Sequence[str], tensors: Sequence[Any], owner: Link) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        dims = tensor.dims if config.max_batch_size else _full_dims(tensor, owner)
        declared = getattr(config, side).add(name=name, data_type=tensor.data_type, dims=dims)
        if side == "input":
            declared.optional = tensor.optional and len(tensors) > 1


def _add_step(
    config: Any,
    model: str,
    inputs: Sequence[Any],
    sources: Sequence[str],
    outputs: Sequence[Any],
    targets: Sequence[str],
) -> None:
    step = config.ensemble_scheduling.step.add(model_name=model, model_version=-1)
    step.input_map.update(zip((tensor.name for tensor in inputs), sources, strict=True))
    step.output_map.update(zip((tensor.name for tensor in outputs), targets, strict=True))


def _in_form(tensors: Sequence[Any], as_text: bool) -> list[Any]:
    """`X` and `X_text` are two forms of one tensor."""
    names = {tensor.name for tensor in tensors}
    unused = {name if as_text else name + _TEXT for name in names if name + _TEXT in names}
    return [tensor for tensor in tensors if tensor.name not in unused]


def _fits(output: Any, first: Link, tensor: Any, rest: Link) -> bool:
    """Triton adds or drops a batch axis of one between steps."""
    shapes = [(output.dims, tensor.dims), (_full_dims(output, first), _full_dims(tensor, rest))]
    return output.data_type == tensor.data_type and any(
        len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))
        for one, other in shapes
    )


def _full_dims(tensor: Any, owner: Link) -> list[int]:
    return [-1] * bool(owner.config.max_batch_size) + list(tensor.dims)


def _described(tensors: Sequence[Any], owner: Link) -> str:
    return ", ".join(
        f"'{tensor.name}' {model_config_pb2.DataType.Name(tensor.data_type).removeprefix('TYPE_')} "
        f"{_full_dims(tensor, owner)}"
        for tensor in tensors
    )
