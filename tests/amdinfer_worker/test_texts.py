import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amdinfer_worker.pretrained.texts import ON_ACCELERATOR, ON_CPU, by_length
from tests.support.hugging_face import exporting_python
from tests.support.models import minilm_tokenizer
from tests.support.programs import output_of
from tests.support.triton import CHECKOUT

LONG_PAIRS = """
import itertools, sys, tokenizers
from amdinfer_worker.pretrained.recipe import TextSteps
from amdinfer_worker.pretrained.texts import Tokenizer

assert tokenizers.__version__.startswith("0.")
texts = [" ".join(f"unaffordable{n}," for n in range(words)) for words in (0, 2, 9, 14, 70, 71)]
for side in ("left", "right"):
    ours = Tokenizer(sys.argv[1], TextSteps([], 32, 0, truncation_side=side))
    plain = tokenizers.Tokenizer.from_file(sys.argv[1])
    plain.no_padding()
    plain.enable_truncation(32, direction=side)
    for first, second in itertools.product(texts, texts):
        assert ours.encode([first], [second])[0].ids == plain.encode(first, second).ids
    print(len(ours.encode(["a " * 3000], ["b " * 3000])[0].overflowing))
"""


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


@pytest.mark.timeout(900)
def test_the_older_tokenizers_cut_a_long_pair_alike_and_keep_few_parts():
    parts = output_of(exporting_python(), "-c", LONG_PAIRS, minilm_tokenizer(), cwd=CHECKOUT).split()
    assert len(parts) == 2 and max(map(int, parts)) < 100
