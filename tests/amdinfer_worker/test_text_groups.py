import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from amdinfer_worker.pretrained.texts import ON_ACCELERATOR, ON_CPU, by_length


@given(st.lists(st.integers(0, 3000), max_size=200), st.sampled_from([ON_CPU, ON_ACCELERATOR]))
def test_each_row_runs_once_within_the_bounds(lengths, grouping):
    groups = list(by_length(lengths, grouping))
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for group in groups:
        own = [lengths[row] for row in group]
        assert max(own) * len(own) - sum(own) <= grouping.padding
        assert max(own) * len(own) <= grouping.tokens or len(own) == 1


def test_mixed_lengths_make_few_calls_and_little_padding():
    lengths = np.random.default_rng(0).integers(5, 60, 128)
    groups = list(by_length(lengths.tolist(), ON_CPU))
    assert len(groups) < 20
    assert sum(lengths[group].max() * len(group) for group in groups) < 1.1 * lengths.sum()
