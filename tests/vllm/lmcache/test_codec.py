"""Our codec against LMCache's, in both directions."""

import struct

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lmcache.v1 import protocol as theirs
from lmcache.v1.memory_management import MemoryFormat

from kvferry.fronts import lmcache as ours

FIELDS = st.sampled_from([0, 1, 256]) | st.integers(0, (1 << 31) - 1)
SHAPES = st.lists(FIELDS, max_size=4).map(torch.Size)
GROUPS = st.lists(st.tuples(SHAPES, st.sampled_from(list(theirs.DTYPE_TO_INT))), min_size=1)
CODES = st.tuples(st.sampled_from(list(theirs.INT_TO_DTYPE)), *[FIELDS] * 4)


def assert_read_alike(record, groups):
    mine, expected = (
        ours.RemoteMetadata.deserialize(record),
        theirs.RemoteMetadata.deserialize(record),
    )
    assert (mine.length, mine.shapes) == (expected.length, expected.shapes)
    assert [name and getattr(torch, name) for name in mine.dtypes] == expected.dtypes
    assert mine.fmt.name == expected.fmt.name
    assert mine.serialize() == expected.serialize()
    assert ours.RemoteMetadata.deserialize(record + b"more", groups) == mine


def test_the_formats_are_the_same():
    assert {f.name: f.value for f in ours.MemoryFormat} == {f.name: f.value for f in MemoryFormat}


@settings(max_examples=300)
@given(FIELDS, GROUPS, st.sampled_from(MemoryFormat))
def test_records_are_written_alike(length, groups, fmt):
    theirs.init_remote_metadata_info(len(groups))
    fields = length, *map(list, zip(*groups, strict=True)), fmt
    record = ours.RemoteMetadata(*fields).serialize()
    assert record == theirs.RemoteMetadata(*fields).serialize()
    assert_read_alike(record, len(groups))


@settings(max_examples=300)
@given(FIELDS, st.lists(CODES, min_size=1), st.sampled_from(MemoryFormat))
def test_records_are_read_alike(length, groups, fmt):
    theirs.init_remote_metadata_info(len(groups))
    packed = b"".join(struct.pack("<5i", *group) for group in groups)
    assert_read_alike(struct.pack("<2i", length, fmt.value) + packed, len(groups))


@given(SHAPES, st.sampled_from(MemoryFormat))
def test_shapes_are_padded_and_stripped_alike(shape, fmt):
    dims = theirs.pad_shape_to_4d(shape)
    assert list(ours.pad_shape(shape)) == dims
    assert ours.strip_shape(dims, fmt.value) == theirs.strip_shape_padding(dims, fmt)
