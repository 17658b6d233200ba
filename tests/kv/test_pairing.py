import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvferry.kv.pairing import cut, is_aligned, pair, split
from kvferry.kv.spans import join

pieces = st.lists(st.tuples(st.integers(0, 200), st.integers(1, 30)), min_size=1, max_size=12)


def spans_of(listed):
    return join(*np.array(listed, np.int64).T.copy())


def each_byte(spans):
    lengths = np.diff(spans[:, 1], prepend=0)
    assert (lengths > 0).all()
    return [at + n for at, length in zip(spans[:, 0], lengths, strict=True) for n in range(length)]


@given(pieces, st.integers(0, 400), st.integers(0, 400))
def test_cut_is_a_slice(listed, start, stop):
    spans = spans_of(listed)
    assert each_byte(cut(spans, start, stop)) == each_byte(spans)[start:stop]


@given(pieces, st.lists(st.integers(0, 230)).map(sorted))
def test_split_keeps_the_stream_and_crosses_no_edge(listed, edges):
    spans = split(spans_of(listed), np.array(edges, np.int64))
    assert each_byte(spans) == each_byte(spans_of(listed))
    for at, length in zip(spans[:, 0], np.diff(spans[:, 1], prepend=0), strict=True):
        assert not any(at < edge < at + length for edge in edges)


@given(pieces, pieces, st.integers(1, 40), st.integers(1, 9), st.integers(1, 99))
def test_pairs_match_the_bytes_of_both_sides_within_their_limits(one, other, longest, rows, nbytes):
    source, target = spans_of(one), spans_of(other)
    tables = list(pair(source, target, longest=longest, rows=rows, nbytes=nbytes))
    moves = [(a + n, b + n) for table in tables for a, b, length in table for n in range(length)]
    assert moves == list(zip(each_byte(source), each_byte(target), strict=False))
    for table in tables:
        assert len(table) <= rows
        assert table[:, 2].max() <= longest
        assert table[:, 2].sum() <= nbytes


def test_alignment_covers_addresses_and_lengths():
    found = [is_aligned(spans_of([(32, 16), piece]), 16) for piece in ((64, 32), (72, 32), (64, 8))]
    assert found == [True, False, False]
