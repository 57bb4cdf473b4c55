"""For workers that prepare a caller's pages once, as by pinning them, and use them many times."""

from __future__ import annotations

from typing import Any

from shm.link.attach import MappedRegion, mapped


def region_of(array: Any) -> MappedRegion | None:
    """The shared host region that `array` lies in, with its `address`, `nbytes` and `on_close`."""
    while array is not None:
        if region := mapped.get(id(array)):
            return region
        array = getattr(array, "base", None)
    return None
