"""tests/vllm/lmcache compares the codec with LMCache's own."""

import re
import struct
from pathlib import Path

import pytest

from kvferry.errors import LayoutError
from kvferry.fronts.lmcache import MemoryFormat, RemoteMetadata, pad_shape, strip_shape


def test_a_record_of_two_groups():
    metadata = RemoteMetadata(90, [(2, 3, 4), (42,)], ["float16", "uint8"], MemoryFormat.KV_T2D)
    record = struct.pack("<12i", 90, 2, 2, 2, 3, 4, 0, 6, 42, 0, 0, 0)
    assert metadata.serialize() == record
    assert metadata.described_bytes == 90
    assert RemoteMetadata.deserialize(record) == metadata
    assert RemoteMetadata.deserialize(record + b"payload", groups=2) == metadata
    metadata.serialize_into(buffer := bytearray(50))
    assert buffer == record + bytes(2)


@pytest.mark.parametrize(
    ("dims", "fmt", "shape"),
    [
        ((42, 0, 0, 0), 1, (42,)),
        ((0, 0, 0, 0), 1, (0,)),
        ((2, 0, 3, 0), 0, (2, 0, 3)),
        ((42, 0, 0, 0), 4, (42, 0, 0, 0)),
        ((42, 0, 0, 0), 5, (42, 0, 0, 0)),
    ],
)
def test_shapes(dims, fmt, shape):
    assert strip_shape(dims, fmt) == shape
    assert pad_shape(shape) == dims


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: RemoteMetadata(1, [(1,) * 5], ["uint8"], 1).serialize(), "over 4 dims"),
        (lambda: RemoteMetadata(1 << 31, [(1,)], ["uint8"], 1), "2,147,483,648"),
        (lambda: RemoteMetadata(1, [(-1,)], ["uint8"], 1), "is -1"),
        (lambda: RemoteMetadata(1, [(1,)], ["int8"], 1), "no dtype 'int8'"),
        (lambda: RemoteMetadata(1, [(1,)], ["uint8"], 9), "no format 9"),
        (lambda: RemoteMetadata(1, [(1,), (1,)], ["uint8"], 1), "a shape and a dtype for each"),
        (lambda: RemoteMetadata(1, [(1,)], [None], 1).serialize_into(bytearray(27)), "28 bytes"),
        (lambda: RemoteMetadata.deserialize(bytes(29)), "29 bytes are not a record"),
        (lambda: RemoteMetadata.deserialize(bytes(28), groups=2), "not a record"),
        (lambda: RemoteMetadata.deserialize(bytes(28), groups=0), "not a record"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(LayoutError, match=cause):
        misuse()


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs/lmcache.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
