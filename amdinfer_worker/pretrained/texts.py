"""Turns texts into batches of tokens that hold little padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amdinfer_worker import BadInput, WorkerError
from amdinfer_worker.loading.extras import require
from amdinfer_worker.pretrained.recipe import TextSteps

MAX_TEXT_BYTES = 1 << 20


class Grouping(NamedTuple):
    padding: int
    """The tokens that cost as much as another call does."""
    tokens: int
    """The most in one call, unless one text has more."""


ON_CPU, ON_ACCELERATOR = Grouping(16, 1024), Grouping(2048, 16384)
PACKED = Grouping(64, 384)
"""Only attention sees the padding there, so a group can hold more of it."""


def by_length(lengths: Sequence[int], grouping: Grouping) -> Iterator[list[int]]:
    """The rows of each call, longest first. A group ends where more padding would cost more than a call."""
    group: list[int] = []
    width = padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[row]
        if group and (padding > grouping.padding or width * (len(group) + 1) > grouping.tokens):
            yield group
            group = []
        if not group:
            width, padding = lengths[row], 0
        group.append(row)
    if group:
        yield group


def decoded(name: str, values: np.ndarray) -> list[str]:
    if (longest := max(map(len, values), default=0)) > MAX_TEXT_BYTES:
        raise BadInput(
            f"a '{name}' has {longest:,} bytes; the limit is {MAX_TEXT_BYTES:,}, so send its start"
        )
    try:
        return [value.decode() for value in values]
    except UnicodeDecodeError as error:
        raise BadInput(f"a '{name}' is not UTF-8 ({error}); encode it as that") from None


class _OlderEncoder:
    """Version 0 of the library combines every cut-off part of a pair: gigabytes for two texts of 40 kB."""

    def __init__(self, tokenizer: Any, steps: TextSteps) -> None:
        self._tokenizer, self._steps = tokenizer, steps
        tokenizer.no_padding()
        self._truncate()

    def __call__(self, *texts: str) -> Any:
        limit = self._steps.max_tokens
        if len(texts) == 1 or sum(map(len, texts)) < 8 * limit:
            return self._tokenizer.encode(*texts)
        self._tokenizer.no_truncation()
        try:
            spans = [self._tokenizer.encode(text, add_special_tokens=False).offsets for text in texts]
        finally:
            self._truncate()
        # The longer one stays so, since it gets the odd token.
        kept = (3 * limit, 2 * limit) if len(spans[0]) > len(spans[1]) else (2 * limit, 3 * limit)
        return self._tokenizer.encode(*map(self._shortened, texts, spans, kept))

    def _shortened(self, text: str, spans: Sequence[tuple[int, int]], tokens: int) -> str:
        if len(spans) <= tokens:
            return text
        return (
            text[spans[-tokens][0] :] if self._steps.truncation_side == "left" else text[: spans[tokens][0]]
        )

    def _truncate(self) -> None:
        self._tokenizer.enable_truncation(self._steps.max_tokens, direction=self._steps.truncation_side)


class Tokenizer:
    def __init__(self, file: Path, steps: TextSteps) -> None:
        self._steps = steps
        library = require("tokenizers")
        try:
            tokenizer = library.Tokenizer.from_file(str(file))
        except Exception as error:  # It raises that very class.
            raise WorkerError(f"{file.name} cannot be read ({error}); add the model again") from None
        if library.__version__.startswith("0."):
            self._encode: Callable[..., Any] = _OlderEncoder(tokenizer, steps)
        else:
            tokenizer.padding = None
            tokenizer.truncation = library.Truncation(steps.max_tokens, direction=steps.truncation_side)
            compiled = tokenizer.compile()
            self._encode = lambda *texts: compiled.encode(texts if len(texts) > 1 else texts[0])

    def encode(self, first: Sequence[str], *second: Sequence[str]) -> list[Any]:
        """One at a time: the library's own threads would compete with the model's."""
        prompt = self._steps.prompt
        return [self._encode(prompt + text, *pair) for text, *pair in zip(first, *second, strict=True)]

    def tensors(self, encodings: Sequence[Any]) -> dict[str, np.ndarray]:
        steps = self._steps
        width = max(1, *map(len, encodings))
        ids = np.full((len(encodings), width), steps.pad_id, np.int64)
        mask, types = np.zeros_like(ids), np.zeros_like(ids)
        for row, encoding in enumerate(encodings):
            start = width - len(encoding) if steps.padding_side == "left" else 0
            place = row, slice(start, start + len(encoding))
            ids[place], mask[place], types[place] = encoding.ids, 1, encoding.type_ids
        made = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return {name: made[name] for name in steps.tensors}
