"""ONNX Runtime's Python interface takes and gives `str`, and a BYTES tensor may hold any bytes.

Bytes that are not UTF-8 cross the model as characters from the end of Unicode's private area, and come back
as the bytes that they were.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from amdinfer_worker import Arrays

_STAND_INS = 0x10FE00
_STAND_IN = re.compile(f"[{chr(_STAND_INS + 0x80)}-{chr(_STAND_INS + 0xFF)}]")
_ESCAPED = re.compile(f"[\udc80-\udcff]|{_STAND_IN.pattern}")


def run_on_text(run: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
    try:
        feeds, encode = _mapped(_decode, inputs), str.encode
    except UnicodeDecodeError:
        feeds, encode = _mapped(_escape, inputs), _unescape  # type: ignore[assignment]
    return _mapped(encode, run(feeds))


def _mapped(convert: Callable[[Any], Any], arrays: Arrays) -> Arrays:
    return {
        name: np.array([*map(convert, array.flat)], object).reshape(array.shape)
        if array.dtype.hasobject
        else array
        for name, array in arrays.items()
    }


def _decode(item: bytes | str) -> str:
    return item if isinstance(item, str) else item.decode()


def _escape(item: bytes | str) -> str:
    def stand_ins(match: re.Match[str]) -> str:
        return "".join(chr(_STAND_INS + byte) for byte in match[0].encode(errors="surrogateescape"))

    return _ESCAPED.sub(stand_ins, item if isinstance(item, str) else item.decode(errors="surrogateescape"))


def _unescape(text: str) -> bytes:
    surrogates = _STAND_IN.sub(lambda match: chr(ord(match[0]) - _STAND_INS + 0xDC00), text)
    return surrogates.encode(errors="surrogateescape")
