"""Keeps track of the free ranges of one arena."""

from __future__ import annotations

from bisect import bisect_left


class FreeList:
    """First fit, so that the low addresses, whose pages are warm, are used again and again."""

    def __init__(self, size: int) -> None:
        self.ranges = [(0, size)]
        """Sorted (start, end) pairs, none touching the next."""
        self._too_small = (0, 0)
        """A size, and how many ranges at the front are shorter. Searching those again would be quadratic."""

    def take(self, size: int) -> int | None:
        ranges, (known, count) = self.ranges, self._too_small
        for index in range(count if size >= known else 0, len(ranges)):
            start, end = ranges[index]
            if end - start >= size:
                ranges[index : index + 1] = [(start + size, end)] if end - start > size else []
                self._too_small = size, index
                return start
        self._too_small = size, len(ranges)
        return None

    def give(self, start: int, size: int) -> None:
        ranges, end = self.ranges, start + size
        first = last = bisect_left(ranges, (start, end))
        if last < len(ranges) and ranges[last][0] == end:
            end = ranges[last][1]
            last += 1
        if first and ranges[first - 1][1] == start:
            first -= 1
            start = ranges[first][0]
        ranges[first:last] = [(start, end)]
        if first < self._too_small[1]:
            self._too_small = self._too_small[0], first
