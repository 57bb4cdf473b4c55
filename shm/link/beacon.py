"""How a caller on this host tells a worker from a plain Python model where no supervisor can say.

Each instance holds an abstract socket's name, made from its model's name and tensors. Nothing is sent on it.
"""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Callable, Mapping
from typing import Any

from shm.tensors.model_config import config_tensors

_SLOTS = 256


def light(config: Mapping[str, Any]) -> socket.socket:
    """It stays lit for as long as the socket is kept."""
    beacon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    _try_each_name(config, beacon.bind)
    return beacon


def is_lit(config: Mapping[str, Any]) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return _try_each_name(config, probe.connect)


def _try_each_name(config: Mapping[str, Any], use: Callable[[str], None]) -> bool:
    tensors = [str(tensor) for key in ("input", "output") for tensor in config_tensors(config, key, False)]
    digest = hashlib.sha256(ascii([config["name"], tensors]).encode()).hexdigest()
    for slot in range(_SLOTS):
        try:
            use(f"\0amdinfer.{digest}.{slot}")
        except OSError:
            continue
        return True
    return False
