"""Finds the parameters in a config that nothing reads."""

from __future__ import annotations

import contextlib
import difflib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType
from typing import Any

from amdinfer_worker.settings import Settings
from amdinfer_worker.worker import BaseWorker, Declaration

_READ_ELSEWHERE = ("class_names", "pixel_scale", "EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
"""By `amdinfer infer` and by Triton. The first two may have a suffix, as in `class_names.2`."""


class Parameters(dict[str, str]):
    """Notes each name that is asked for, present or not. Going through them all asks for them all."""

    def __init__(self, *items: Any, **named: str) -> None:
        super().__init__(*items, **named)
        self.asked: set[object] = set()

    def __getitem__(self, key: str) -> str:
        self.asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.asked.add(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        self.asked.update(self.keys())
        return super().__iter__()

    def items(self) -> Any:
        self.asked.update(self.keys())
        return super().items()

    def unread(self) -> list[str]:
        return sorted(key for key in self.keys() - self.asked if key.partition(".")[0] not in _READ_ELSEWHERE)


def unread_parameters(worker_class: type[BaseWorker], settings: Settings, declared: Declaration) -> list[str]:
    """A warning for each parameter that a worker has not asked for now that it has loaded."""
    parameters = settings.parameters
    if not isinstance(parameters, Parameters) or not parameters.unread():
        return []
    parameters.asked |= _named_for_later(worker_class)
    # These the server, or the worker when it completed the config, may have acted on already.
    effects = {"batch": str(settings.max_batch_size), "batch_size": str(settings.max_batch_size)}
    for key in parameters.unread():
        value = dict.__getitem__(parameters, key).strip().lower()
        if effects.get(key) == value or (
            key == "device" and settings.device.startswith(value.replace("gpu", "cuda"))
        ):
            parameters.asked.add(key)
    if parameters.unread():
        parameters.asked |= _asked_when_completing(worker_class, settings, declared)
    absent = {*parameters.asked, *_READ_ELSEWHERE} - parameters.keys()
    known = {name.lower(): name for name in absent if isinstance(name, str)}
    warnings = []
    for key in parameters.unread():
        nearest = difflib.get_close_matches(key.lower(), known, 1)
        advice = f"did you mean '{known[nearest[0]]}'?" if nearest else "remove it"
        warnings.append(f"nothing reads the parameter {key!r}; {advice}")
    return warnings


def _asked_when_completing(
    worker_class: type[BaseWorker], settings: Settings, declared: Declaration
) -> set[object]:
    """Another process filled in the config's tensors, perhaps from parameters that they now make needless."""
    parameters = Parameters(dict.items(settings.parameters))  # type: ignore[arg-type]
    with contextlib.suppress(Exception):
        blank = replace(
            settings, parameters=parameters, inputs=(), outputs=(), max_batch_size=0, device="cpu"
        )
        if _outline(worker_class.declare(blank)) == _outline(declared):
            return parameters.asked
    return set()


def _outline(declared: Declaration) -> tuple[object, ...]:
    return *map(str, (*declared.inputs, *declared.outputs)), declared.max_batch_size


def _named_for_later(worker_class: type) -> set[object]:
    """The strings in the methods that run after the load, which may read a parameter only then."""
    methods = inspect.getmembers(
        worker_class, lambda member: inspect.isfunction(member) or isinstance(member, property)
    )
    codes = [
        getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)
        for name, method in methods
        if name != "__init__"
    ]
    found: set[object] = set()
    while codes:
        for constant in getattr(codes.pop(), "co_consts", ()):
            if isinstance(constant, CodeType):
                codes.append(constant)
            elif isinstance(constant, str):
                found.add(constant)
    return found
