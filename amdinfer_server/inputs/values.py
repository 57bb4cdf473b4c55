"""Reads one argument: a file of any kind that we know, standard input, or JSON written in place."""

from __future__ import annotations

import io
import math
import os
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.inputs.json_text import MAX_JSON_BYTES, parse_json, read_limited
from amdinfer_server.inputs.made_up import check_room

_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK\3\4", b"\x80"
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
_FORMATS = "give an image, a .npy or .npz file, or JSON"


@dataclass(frozen=True)
class ImageFile:
    """Read only when the tensor that it is for is known."""

    path: Path


def read_value(argument: str) -> Any:
    """An array, JSON data, an ImageFile, or a dict of arrays or JSON data by name."""
    if argument == "-":
        return _from_pipe(sys.stdin.buffer, "standard input")
    path = Path(os.path.expanduser(argument))
    if not os.path.exists(path):
        if argument.lstrip().startswith(("[", "{", '"')) or _is_scalar(argument):
            return parse_json(os.fsencode(argument), "the argument")
        raise NotFound(f"there is no file {argument}")
    if path.is_dir():
        raise InvalidRequest(f"{path} is a folder; name the files in it, as in {path}/*.jpg")
    try:
        with path.open("rb") as stream:
            if not path.is_file():
                return _from_pipe(stream, argument)
            head = stream.read(len(_NPY))
            stream.seek(0)
            if head.startswith((_NPY, _ZIP, _PICKLE)):
                return _from_numpy(stream, head, argument)
        if head.startswith(_IMAGE_STARTS) or path.suffix.lower() in _IMAGE_SUFFIXES:
            return ImageFile(path)
        if path.suffix.lower() in (".npy", ".npz"):
            raise InvalidRequest(f"{path} is not in NumPy's format; write it with numpy.save")
        return _from_json(read_limited(path), argument)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror or error}") from None


def read_bytes(argument: str) -> bytes:
    """A file, or standard input, as it is."""
    if argument == "-":
        return sys.stdin.buffer.read()
    path = Path(os.path.expanduser(argument))
    try:
        check_room(path.stat().st_size, argument)
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def _is_scalar(argument: str) -> bool:
    try:
        return math.isfinite(float(argument))
    except ValueError:
        return argument in ("true", "false")


def _from_pipe(stream: IO[bytes], source: str) -> Any:
    content = stream.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise InvalidRequest(f"a pipe may carry {MAX_JSON_BYTES:,} bytes; save {source} as a .npy file")
    if content.startswith((_NPY, _ZIP, _PICKLE)):
        return _from_numpy(io.BytesIO(content), content[: len(_NPY)], source)
    if content.startswith(_IMAGE_STARTS):
        raise InvalidRequest("an image cannot come through a pipe; name its file")
    return _from_json(content, source)


def _from_json(content: bytes, source: str) -> Any:
    try:
        return parse_json(content, source)
    except InvalidRequest as error:
        if source.lower().endswith(".json"):
            raise
        raise InvalidRequest(f"{error} ({_FORMATS})") from None


def _from_numpy(stream: IO[bytes], head: bytes, source: str) -> Any:
    try:
        if head.startswith(_NPY):
            return _read_array(stream, source)
        if head.startswith(_ZIP):
            with zipfile.ZipFile(stream) as archive:
                if all(name.endswith(".npy") for name in archive.namelist()):
                    return {name[:-4]: _read_array(archive.open(name), source) for name in archive.namelist()}
    except InvalidRequest:
        raise
    except Exception as error:  # NumPy, zipfile and each decompressor report damage in their own ways.
        raise InvalidRequest(f"{source} is cut short or damaged ({error}); save it again") from None
    raise InvalidRequest(
        f"{source} is a pickle or an archive, such as torch.save writes, and is never loaded; "
        "write the array with numpy.save"
    )


def _read_array(stream: IO[bytes], source: str) -> np.ndarray:
    """The header is checked first, since NumPy allocates whatever it claims."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise InvalidRequest(
            f"{source} holds pickled objects, which are never loaded; save an array of numbers"
        )
    check_room(math.prod(shape) * dtype.itemsize, source)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
