"""Reads which kernels an xclbin holds and what they take. XRT checks no argument against that."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

import numpy as np

from shm.xrt.errors import XrtError

_MAGIC = b"xclbin2\0"
_HEADER = struct.Struct("<8s296xQ136xI4x")  # magic, file size, section count
_SECTION = struct.Struct("<I20xQQ")  # kind, offset, size
_METADATA = 2
_BANKS = 6
_BANK = struct.Struct("<24x16s")  # its tag
_TABLES = {
    _BANKS: ("memory banks", 40),
    7: ("wires", 12),
    8: ("compute units", 80),
}  # content, bytes in a row
_MAX_REGISTER_OFFSET = 1 << 16
_SCALAR, _BUFFERS = 0, (1, 2)  # address qualifiers; the others are streams and local memory

_C_TYPES = {
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "unsigned short": "uint16",
    "unsigned char": "uint8",
    "int": "int32",
    "uint": "uint32",
    "unsigned": "uint32",
    "unsigned int": "uint32",
    "long long": "int64",
    "unsigned long long": "uint64",
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Argument:
    """A kernel argument that the host sets."""

    index: int
    name: str
    is_buffer: bool
    c_type: str
    nbytes: int

    def accepts(self, dtype: np.dtype) -> bool:
        """Whether this is a scalar of that type. A type with a name of its own is judged by its size."""
        if self.is_buffer or "*" in self.c_type:
            return False
        if known := _C_TYPES.get(self.c_type.removeprefix("const ")):
            return dtype == known
        # A register is at least four bytes wide, whatever it holds.
        return max(dtype.itemsize, 4) == max(self.nbytes, 4)

    def __str__(self) -> str:
        return f"{self.c_type} {self.name}"


def read_kernels(path: Path) -> dict[str, tuple[Argument, ...]]:
    """The arguments of each kernel, in order, without the streams."""
    with _reading(path) as file:
        project = ElementTree.fromstring(_section(file, _METADATA).rstrip(b"\0"))
        kernels = project.iterfind("platform/device/core/kernel")
        return {kernel.attrib["name"]: _arguments(kernel) for kernel in kernels}


def read_host_banks(path: Path) -> frozenset[int]:
    """The banks that lie in the host's memory. XRT knows them by their tag, whatever their type."""
    with _reading(path) as file:
        table = _section(file, _BANKS)
        rows = table[8:][: int.from_bytes(table[:4], "little") * _BANK.size]
        tags = _BANK.iter_unpack(rows.ljust(-(-len(rows) // _BANK.size) * _BANK.size, b"\0"))
        return frozenset(bank for bank, (tag,) in enumerate(tags) if tag.startswith(b"HOST["))


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise XrtError(f"cannot read the xclbin {path}: {error.strerror}") from error
    except (ValueError, LookupError, ElementTree.ParseError) as error:
        cause = f"its metadata lacks {error}" if isinstance(error, KeyError) else error
        raise XrtError(
            f"{path} is not a usable xclbin: {cause}; use the file that `v++ --link` wrote"
        ) from None


def _section(file: BinaryIO, wanted: int) -> bytes:
    file_size = os.fstat(file.fileno()).st_size
    magic, declared_size, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC:
        raise ValueError("it does not begin with 'xclbin2'")
    if not _HEADER.size + count * _SECTION.size <= declared_size <= file_size:
        raise ValueError("it is cut short")
    sections: dict[int, tuple[int, int]] = {}
    for kind, offset, size in _SECTION.iter_unpack(file.read(count * _SECTION.size)):
        if offset + size > declared_size:
            raise ValueError("a section lies past its end")
        sections.setdefault(kind, (offset, size))
    for kind, (content, row_size) in _TABLES.items():
        offset, size = sections.get(kind, (0, 0))
        file.seek(offset)
        rows = int.from_bytes(file.read(min(size, 4)), "little")
        if not 0 < rows * row_size < size:  # XRT would trust the count
            raise ValueError(f"its table of {content} is missing or damaged")
    if _METADATA not in sections:
        raise ValueError("it describes no kernel")
    offset, size = sections[wanted]
    file.seek(offset)
    return file.read(size)


def _arguments(kernel: ElementTree.Element) -> tuple[Argument, ...]:
    arguments = {}
    for element in kernel.iterfind("arg"):
        fields = element.attrib
        qualifier = int(fields["addressQualifier"])
        # OpenCL's hidden arguments have no id.
        if fields["id"] and (qualifier == _SCALAR or qualifier in _BUFFERS):
            index = int(fields["id"], 0)
            c_type = fields.get("type", "")
            size = int(fields["size"], 0)
            if not 0 <= int(fields["offset"], 0) < _MAX_REGISTER_OFFSET:
                raise ValueError(f"argument {index} lies outside the kernel's registers")
            arguments[index] = Argument(index, fields["name"], qualifier in _BUFFERS, c_type, size)
    return tuple(arguments[index] for index in sorted(arguments))
