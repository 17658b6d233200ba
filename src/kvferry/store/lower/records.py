"""What a lower tier stores about an entry, and the digest that stands for its key."""

from typing import Any

import numpy as np

from kvferry.errors import ProtocolError
from kvferry.native.jit import BYTES, INT, INT_ROWS_OUT, INTS_OUT, Bytes, Ints, array, kernel
from kvferry.native.libc import memcpy
from kvferry.native.xxh3 import xxh3
from kvferry.store.masks import Mask
from kvferry.store.messages import KEY_BYTES, Keys

RECORD = np.dtype(
    [
        ("digest", "<i8", (2,)),
        ("offset", "<i8"),
        ("size", "<i8"),
        ("born_s", "<f8"),
        ("checksum", "<i8"),
        ("seal", "<i8"),
    ],
    align=True,
)
_SEALED_BYTES = RECORD.itemsize - 8

Records = Any  # an array with these fields


def records_of(entries: Records) -> Records:
    """For rows of an index that are about to be written. They lack a place and checksums."""
    records = np.zeros(len(entries), RECORD)
    for name in ("digest", "size", "born_s"):
        records[name] = entries[name]
    return records


def digests_of(keys: Keys) -> Ints:
    """128 bits for each key, which cover its namespace too."""
    lengths, data = np.frombuffer(keys.lengths, np.uint8), np.frombuffer(keys.data, np.uint8)
    if lengths.sum() != len(data) or lengths.max(initial=0) > KEY_BYTES:
        raise ProtocolError("The lengths of the keys do not match their bytes.")
    digests = np.empty((len(lengths), 2), np.int64)
    _digest(lengths, data, np.full(1 + KEY_BYTES // 8, keys.namespace), digests)
    return digests


@kernel(BYTES, BYTES, INTS_OUT, INT_ROWS_OUT)
def _digest(lengths: Bytes, data: Bytes, scratch: Ints, digests: Ints) -> None:
    """`scratch` starts with the namespace, and has room for a key after it."""
    key, text = np.int64(data.ctypes.data), np.int64(scratch.ctypes.data)
    for index in range(len(lengths)):
        length = np.int64(lengths[index])
        memcpy(text + 8, key, length)
        for half in range(2):
            digests[index, half] = xxh3(text, 8 + length, half)
        key += length


def are_sound(records: Records, seed: int, data_bytes: int) -> Mask:
    """Whether each is as it was sealed, and has its bytes among the first `data_bytes`."""
    is_sealed = seals_of(records, seed) == records["seal"]
    return np.asarray(is_sealed & (records["offset"] + records["size"] <= data_bytes))


def seals_of(records: Records, seed: int) -> Ints:
    seals = np.empty(len(records), np.int64)
    _seal(records, seed, seals)
    return seals


@kernel(array(RECORD), INT, INTS_OUT)
def _seal(records: Records, seed: int, seals: Ints) -> None:
    for index in range(len(records)):
        address = np.int64(records.ctypes.data) + index * records.itemsize
        seals[index] = xxh3(address, _SEALED_BYTES, seed)
