"""amdinfer 0.4's config.toml: one model, or a chain of them under `[[models]]`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.dialect import Step, StepTensor
from amdinfer_server.repository.names import check_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_STEPS = 32
_MODEL_KEYS: dict[str, type] = {"name": str, "platform": str, "id": str, "inputs": list, "outputs": list}
_TENSOR_KEYS: dict[str, type] = {"name": str, "datatype": str, "shape": list, "id": str}
_KINDS: dict[type, str] = {str: "a string", list: "an array"}


def parse_steps(text: str) -> tuple[list[Step], list[str]]:
    """The models in order, and a warning for each key that means nothing."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(str(error)[:500]) from None
    unread: list[str] = []
    if "models" in document:
        tables = _checked(document, {"models": list}, "", unread)["models"]
        if not 0 < len(tables) <= MAX_STEPS:
            raise InvalidRequest(f"an ensemble has 1 to {MAX_STEPS} [[models]], not {len(tables)}")
        steps = [_step(table, f"models[{index}].", unread) for index, table in enumerate(tables)]
        _check_chain(steps)
    else:
        steps = [_step(document, "", unread)]
    return steps, [f"nothing reads the key {key!r} of its config" for key in unread]


def _step(table: Any, where: str, unread: list[str]) -> Step:
    table = _checked(table, _MODEL_KEYS, where, unread)
    for key in ("name", "platform", "id") if where else ("name", "platform"):
        if not table.get(key):
            raise InvalidRequest(f"the key '{where}{key}' is missing")
    inputs, outputs = (
        tuple(_tensors(table.get(side, []), where + side, unread)) for side in ("inputs", "outputs")
    )
    return Step(check_name(table["name"], "a model"), table["platform"], table.get("id", ""), inputs, outputs)


def _tensors(tables: list[Any], where: str, unread: list[str]) -> Iterator[StepTensor]:
    for index, table in enumerate(tables):
        table = _checked(table, _TENSOR_KEYS, f"{where}[{index}].", unread)
        if any(type(size) is not int for size in table.get("shape", ())):
            raise InvalidRequest(f"'{where}[{index}].shape' must hold whole numbers")
        yield StepTensor(table.get("name", ""), tuple(table.get("shape", ())), table.get("id", ""))


def _checked(table: Any, keys: dict[str, type], where: str, unread: list[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidRequest(f"'{where.rstrip('.')}' must be a table")
    for key, value in table.items():
        if key not in keys:
            unread.append(where + key)
        elif not isinstance(value, keys[key]):
            raise InvalidRequest(f"'{where}{key}' must be {_KINDS[keys[key]]}")
    return table


def _check_chain(steps: list[Step]) -> None:
    names = [step.name.lower() for step in steps]
    if len(set(names)) < len(names):
        raise InvalidRequest(f"each of the [[models]] needs a name of its own, not {names}")
    for step, following in itertools.pairwise(steps):
        given, taken = [tensor.id for tensor in step.outputs], [tensor.id for tensor in following.inputs]
        if given and taken and given != taken:
            raise InvalidRequest(
                f"'{step.name}' gives the ids {given}, but '{following.name}' takes {taken}. Each model here "
                "takes all the outputs of the one before, in order; for other graphs write a Triton ensemble"
            )
