import errno

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.kv.spans import join, lie_within
from kvferry.memory.copy import copy, wipe
from kvferry.memory.parallel import Control
from tests.support.agents import random_bytes


def scatter(random, total, pieces):
    """Cuts a stream at random, and lays the pieces out in a random order with gaps."""
    lengths = np.diff([0, *sorted(random.integers(0, total + 1, pieces - 1)), total])
    order, starts = random.permutation(pieces), np.zeros(pieces, np.int64)
    starts[order] = np.cumsum(lengths[order] + random.integers(0, 3, pieces)) - lengths[order]
    indices = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(total)
    return starts, lengths, indices


@settings(max_examples=40)
@given(st.sampled_from([0, 1, 300, 70_000, 4_500_001]), st.integers(1, 9000), st.integers(1, 9000))
def test_any_two_scatters_at_any_alignment(total, source_pieces, target_pieces):
    random = np.random.default_rng([total, source_pieces, target_pieces])
    source = random_bytes(total + 2 * source_pieces)
    target = np.zeros(total + 2 * target_pieces, np.uint8)
    from_starts, from_lengths, read = scatter(random, total, source_pieces)
    to_starts, to_lengths, written = scatter(random, total, target_pieces)
    expected = target.copy()
    expected[written] = source[read]
    target_spans = join(to_starts + target.ctypes.data, to_lengths)
    copy(join(from_starts + source.ctypes.data, from_lengths), target_spans, Control())
    assert np.array_equal(target, expected)
    wipe(target_spans, total // 2)
    expected[written[: total // 2]] = 0
    assert np.array_equal(target, expected)


def spans_of(array):
    return np.array([[array.ctypes.data, array.nbytes]])


def test_a_stopped_copy_writes_nothing_more():
    source, target, control = random_bytes(4 << 20), np.zeros(4 << 20, np.uint8), Control()
    control.stop()
    with pytest.raises(OSError, match=str(errno.ECANCELED)):
        copy(spans_of(source), spans_of(target), control)
    assert not target.any()


def test_sides_of_different_sizes_are_refused():
    source, target = random_bytes(9), np.zeros(8, np.uint8)
    with pytest.raises(OSError, match="differ in size"):
        copy(spans_of(source), spans_of(target), Control())


@pytest.mark.parametrize(
    ("spans", "is_inside"),
    [
        ([[100, 100], [350, 150]], True),
        ([[99, 1]], False),
        ([[150, 51]], False),
        ([[150, 200]], False),
        ([[400, 1]], False),
        ([[100, 10], [120, 5]], False),
        ([[100, (1 << 63) - 1]], False),
        ([[-(1 << 63), 1]], False),
    ],
)
def test_bounds(spans, is_inside):
    assert lie_within(np.array(spans), np.array([[100, 200], [300, 400]])) == is_inside
