"""What ties a source to its caller's thread: settings, which can go along, and objects, which cannot."""

from __future__ import annotations

import gc
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

_MOST_OBJECTS, _MOST_MEMBERS, _MOST_VALUES = 500, 8, 64
_ITERATING = frozenset({"__iter__", "__next__", "__getitem__", "__call__"})
_MAKING_ON_DEMAND = frozenset({"hasattr", "AttributeError"})
_LIBRARIES = sys.stdlib_module_names | {"amdinfer_client", "shm"}
_HOLDERS = CellType, BuiltinMethodType, partial
_RLock = type(threading.RLock())
_Lead = tuple[Any, frozenset[str]]
"""An object, and the names in the code that uses it."""


class OnThreads(list[Any]):
    """Sources that will be read on threads of their own, so that a later stage need not search them."""


def thread_settings() -> list[AbstractContextManager[Any]]:
    """Another thread that enters these has this one's PyTorch modes, and its CUDA device and stream."""
    settings = []
    if torch := sys.modules.get("torch"):
        with suppress(AttributeError, TypeError):  # Before 2.4, it lacks the last few of these.
            if torch.is_inference_mode_enabled():
                settings.append(torch.inference_mode())
            if not torch.is_grad_enabled():
                settings.append(torch.no_grad())
            if torch.cuda.is_initialized():
                stream = torch.cuda.current_stream()
                settings += torch.cuda.device(stream.device), torch.cuda.stream(stream)
            if (device := torch.get_default_device()).type != "cpu":
                settings.append(device)
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                settings.append(torch.autocast(kind, torch.get_autocast_dtype(kind)))
    if cupy := sys.modules.get("cupy"):
        with suppress(AttributeError, RuntimeError):  # There is no GPU.
            if (device := cupy.cuda.Device()).id:
                settings.append(device)
            if (stream := cupy.cuda.get_current_stream()).ptr:
                settings.append(stream)
    return settings


def is_bound(source: Iterable[Any]) -> bool:
    """Whether its code names an object that works only on this thread. None of that code is run.

    A thread that is blocked in a source cannot yield results, and a generator that has failed on the wrong
    thread cannot be resumed on the right one. So the thread must be chosen before the first item.
    """
    leads: deque[_Lead] = deque([(source, _ITERATING)])
    seen: dict[tuple[int, frozenset[str]], Any] = {}
    while leads and len(seen) < _MOST_OBJECTS:
        found, names = leads.popleft()
        if gc.is_tracked(found) and (id(found), names) not in seen:
            seen[id(found), names] = found
            with suppress(Exception):  # A proxy may refuse even to be looked at.
                if _works_only_here(found, names):
                    return True
                leads += _leads(found, names)
    return False


def _works_only_here(found: Any, names: frozenset[str]) -> bool:
    kind = type(found)
    if issubclass(kind, threading.local):  # Unless each thread makes its own values.
        has_defaults = kind.__init__ is not threading.local.__init__
        return not (has_defaults or names & _MAKING_ON_DEMAND) and bool(found.__dict__)
    if kind is _RLock:
        return found._is_owned()
    if (sqlite := sys.modules.get("sqlite3")) and issubclass(kind, sqlite.Connection | sqlite.Cursor):
        # Only a trial tells whether it was opened with `check_same_thread=False`.
        with ThreadPoolExecutor(1) as other:
            trial = other.submit(sqlite.Connection.cursor, getattr(found, "connection", found))
        return "thread" in str(trial.exception())
    return False


def _leads(found: Any, names: frozenset[str]) -> Iterable[_Lead]:
    kind = type(found)
    if kind is GeneratorType:  # Reading `f_locals` would keep its present values for good.
        frame = found.gi_frame
        return _used_by(frame.f_code, frame.f_globals, gc.get_referents(found, frame)) if frame else ()
    if kind is FunctionType or (kind is MethodType and type(found.__func__) is FunctionType):
        values = [*(found.__closure__ or ()), found.__defaults__, getattr(found, "__self__", None)]
        return () if _is_a_librarys(found) else _used_by(found.__code__, found.__globals__, values)
    members: Iterable[Any]
    if kind is dict:
        members = () if "__name__" in found else list(islice(found.values(), _MOST_VALUES))
    elif kind in (list, tuple):
        members = found[:_MOST_MEMBERS]
    elif kind in _HOLDERS or (kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")):
        members = gc.get_referents(found)
    else:
        members = _attributes(found, names)
    return [(member, names) for member in members]


def _used_by(code: CodeType, namespace: dict[str, Any], values: list[Any]) -> list[_Lead]:
    names = _ITERATING.union(_names_in(code))
    return [(value, names) for value in (*values, *map(namespace.get, names))]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _attributes(found: Any, names: frozenset[str]) -> Iterator[Any]:
    """Those with these names, taken from the dicts so that no property runs."""
    own: dict[str, Any] = {}
    with suppress(AttributeError):
        own = object.__getattribute__(found, "__dict__")
    yield from map(own.get, names)
    for owner in type(found).__mro__[:-1]:
        for name in names & vars(owner).keys():
            member = vars(owner)[name]
            if type(member) is MemberDescriptorType:  # One of `__slots__`.
                with suppress(AttributeError):
                    yield member.__get__(found)
            elif type(member := member.fget if type(member) is property else member) is not FunctionType:
                yield member
            elif name == "__iter__" and _is_a_librarys(member):  # It wraps an iterable, as DataLoader does.
                yield from filter(_may_give_items, list(own.values()))
            else:
                yield MethodType(member, found)


def _may_give_items(found: Any) -> bool:
    kind = type(found)
    return hasattr(kind, "__iter__") or hasattr(kind, "__getitem__") or kind.__module__ == "sqlite3"


def _is_a_librarys(function: Any) -> bool:
    """What a library keeps for each thread, it makes again on another."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in _LIBRARIES or "-packages/" in function.__code__.co_filename
