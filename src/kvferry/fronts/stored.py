"""How LMCache's keys and values lie in the store, all in one namespace.

An entry's key is a tag and the digest of the client's key. The tags keep the two fronts apart,
since only one has a password. Both read imported chunks, which neither can write.

An entry's bytes are the payload, LMCache's record of it if there is one, and the record's size.
"""

import struct
from enum import Enum

from blake3 import blake3

LM_SLOTS, RESP_SLOTS = (b"L", b"l"), (b"R", b"r")
RECORD_SIZE = struct.Struct("<I")

_IMPORTED_CHUNK, _IMPORTED_VALUE = b"C", b"V"


class Part(bytes, Enum):
    """What LMCache's redis:// client adds to a chunk's key."""

    RECORD = b"metadata"
    PAYLOAD = b"kv_bytes"


def digest_of(key: bytes) -> bytes:
    return blake3(key).digest()


def chunk_key(key: bytes) -> bytes:
    """Of an imported chunk with a record of one group, which every client can read."""
    return _IMPORTED_CHUNK + digest_of(key)


def value_key(key: bytes) -> bytes:
    """Of an imported value that only RESP can carry."""
    return _IMPORTED_VALUE + digest_of(key)


def trailer_of(record: bytes) -> bytes:
    return record + RECORD_SIZE.pack(len(record))
