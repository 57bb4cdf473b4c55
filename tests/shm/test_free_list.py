import itertools

from hypothesis import given
from hypothesis import strategies as st

from shm.memory.free_list import FreeList


@given(st.lists(st.integers(-8, 6).filter(bool), min_size=30, max_size=120))
def test_skipping_short_ranges_is_still_first_fit(steps):
    free, taken = FreeList(64), []
    for step in steps:
        if step > 0:
            first_fit = next((start for start, end in free.ranges if end - start >= step), None)
            assert free.take(step) == first_fit
            taken += [] if first_fit is None else [(first_fit, step)]
        elif taken and step % 3:
            free.give(*taken.pop(step % len(taken)))


@given(st.lists(st.tuples(st.integers(1, 40), st.none() | st.integers(0, 100)), max_size=60))
def test_ranges_never_overlap_and_merge_again_when_given_back(steps):
    free, taken = FreeList(256), []
    for size, victim in steps:
        if victim is not None and taken:
            free.give(*taken.pop(victim % len(taken)))
        elif (start := free.take(size)) is not None:
            taken.append((start, size))
        else:
            assert all(end - start < size for start, end in free.ranges)
        spans = sorted([*free.ranges, *((start, start + size) for start, size in taken)])
        assert (spans[0][0], spans[-1][1]) == (0, 256)
        assert all(left[1] == right[0] for left, right in itertools.pairwise(spans))
    for block in taken:
        free.give(*block)
    assert free.ranges == [(0, 256)]
