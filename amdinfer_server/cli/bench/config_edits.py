"""Sets single values in a config.pbtxt, and leaves every other character of it as it was."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_TOKEN = re.compile(r"""\#[^\r\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+|[{}<>\[\]]""")


@dataclass
class _Field:
    name: str
    start: int
    end: int
    """Its value lies between these, with any brackets."""
    fields: list[_Field] = field(default_factory=list)

    def named(self, name: str) -> list[_Field]:
        return [each for each in self.fields if each.name == name]


def with_value(text: str, path: str, value: str) -> str:
    """`text` must be valid. `path` is a field, or `message.field`; what is missing of it is added."""
    outer, _, name = path.rpartition(".")
    message = _parse(text)
    if outer and not message.named(outer):
        return _appended(text, f"{outer} {{ {name}: {value} }}")
    if outer:
        message = message.named(outer)[0]
    if not (found := message.named(name)):
        if not outer:
            return _appended(text, f"{name}: {value}")
        return f"{text[: message.start + 1]} {name}: {value}{text[message.start + 1 :]}"
    for each in reversed(found):  # A repeated field may be written several times.
        text = _replaced(text, each, value)
    return text


def with_parameter(text: str, key: str, value: str) -> str:
    """Of several entries with that key, the last one counts."""
    for entry in reversed(_parse(text).named("parameters")):
        if any(text[each.start : each.end] in (f'"{key}"', f"'{key}'") for each in entry.named("key")):
            for old in (each for outer in entry.named("value") for each in outer.named("string_value")):
                return _replaced(text, old, f'"{value}"')
            break
    return _appended(text, f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')


def _replaced(text: str, old: _Field, value: str) -> str:
    """A list may have comments within it, which then follow it."""
    comments = (token[0] for token in _TOKEN.finditer(text, old.start, old.end) if token[0][0] == "#")
    kept = "".join(f" {comment}{_newline(text)}" for comment in comments)
    return text[: old.start] + value + kept + text[old.end :]


def _newline(text: str) -> str:
    return next((each for each in ("\r\n", "\r") if each in text), "\n")


def _appended(text: str, line: str) -> str:
    newline = _newline(text)
    return text + newline * (text[-1:] not in "\r\n\ufeff") + line + newline


def _parse(text: str) -> _Field:
    tokens = [token for token in _TOKEN.finditer(text) if token[0][0] != "#"]
    return _Field("", 0, len(text), list(_fields(tokens[::-1])))


def _fields(rest: list[re.Match[str]]) -> Iterator[_Field]:
    """Takes a message's tokens off the end of `rest`, up to its closing bracket."""
    while rest and rest[-1][0] not in "}>":
        yield from _values(rest.pop()[0], rest)


def _values(name: str, rest: list[re.Match[str]]) -> list[_Field]:
    """Each message of a list is a field of its own, but a list of numbers is one value."""
    first = last = rest.pop()
    if first[0] in "{<":
        fields = list(_fields(rest))
        return [_Field(name, first.start(), rest.pop().end(), fields)]
    if first[0] == "[":
        is_of_values = rest[-1][0] not in "{<]" or name == "preferred_batch_size"
        items = []
        while rest[-1][0] != "]":
            items += _values(name, rest)
        last = rest.pop()
        if not is_of_values:
            return items
    while first[0][0] in "\"'" and rest and rest[-1][0][0] in "\"'":  # Strings side by side are one.
        last = rest.pop()
    return [_Field(name, first.start(), last.end())]
