"""The raw tensors in an encoded gRPC message, which protobuf would copy. It reads fields in any order."""

from __future__ import annotations

RAW_INPUTS, RAW_OUTPUTS = 7, 6
_LENGTH_DELIMITED = 2
_MOST_FIELDS = 4096


def raw_content_head(field: int, nbytes: int) -> bytes:
    """What goes before a tensor's bytes."""
    encoded = bytearray([field << 3 | _LENGTH_DELIMITED])
    while nbytes > 0x7F:
        encoded.append(nbytes & 0x7F | 0x80)
        nbytes >>= 7
    encoded.append(nbytes)
    return bytes(encoded)


def cut_raw_contents(message: memoryview, field: int) -> tuple[bytes, list[memoryview]]:
    """All else, and the raw contents. What cannot be told apart here stays for protobuf to read or refuse."""
    rest, contents, start = [], [], 0
    for _ in range(_MOST_FIELDS):
        if start >= len(message) or message[start] & 0x87 != _LENGTH_DELIMITED:
            break
        body, length, byte = start + 1, 0, 0x80
        for shift, byte in zip(range(0, 35, 7), message[body : body + 5], strict=False):
            body, length = body + 1, length | (byte & 0x7F) << shift
            if byte < 0x80:
                break
        if byte >= 0x80 or body + length > len(message):
            break
        if message[start] >> 3 == field:
            contents.append(message[body : body + length])
        else:
            rest.append(message[start : body + length])
        start = body + length
    return b"".join([*rest, message[start:]]), contents
