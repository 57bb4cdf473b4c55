"""What `client.infer` returns."""

from __future__ import annotations

from typing import Any

WIRE, TRITON_SHM, REFERENCE, LANE = "wire", "triton-shm", "reference", "lane"


class Result(dict[str, Any]):
    """A model's outputs by name. They stay valid for as long as you hold them."""

    transport: str = WIRE
    """How the tensors travelled: "wire", "triton-shm", "reference" or "lane"."""
    reason: str = ""
    """Why that transport was chosen, or why an input had to be copied. Empty if there is nothing to say."""
    version: str = ""
    """The version of the model that answered."""
    context: Any = None
    source: Any = None
    """These two are those of a stage's item."""
    index: int | None = None
    """That item's position in its source."""
