"""The model, and the text that every rival gets."""

from __future__ import annotations

import random
import re
from pydoc_data.topics import topics

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CALLERS = 32


def sentences(count: int = 512) -> list[str]:
    """From Python's language reference, which comes with the interpreter."""
    paragraphs = (part for text in topics.values() for part in text.split("\n\n") if part[:1].isalpha())
    found = {each for part in paragraphs for each in re.split(r"(?<=[.?]) (?=[A-Z])", " ".join(part.split()))}
    return random.Random(0).sample(sorted(each for each in found if each.endswith(".")), count)
