"""The files of LMCache's `fs` backends, and the store entries that each one becomes."""

import os
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvferry.errors import LayoutError
from kvferry.fronts.limits import MAX_LENGTH
from kvferry.fronts.lmcache.codec import GROUP, HEAD, RemoteMetadata, record_bytes
from kvferry.fronts.stored import (
    LM_SLOTS,
    RESP_SLOTS,
    Part,
    chunk_key,
    digest_of,
    trailer_of,
    value_key,
)

MAX_GROUPS = 1024

# The model, world size, rank, hash and dtype; then perhaps a layer and tags.
_ENGINE_KEY = re.compile(rb"[^@]*@\d+@\d+@-?[0-9a-f]+@\w+(@.*)?", re.DOTALL)
# The model, rank, group and hash; then perhaps a salt. Only a file's name has the 0x.
_MULTIPROCESS_KEY = re.compile(rb"([^@]*@)0x([0-9a-f]{8,}@[0-9a-f]+@[0-9a-f]+(@[^@]+)?)")


class SkippedError(Exception):
    """Says why a file is not imported."""


class ChunkFile(NamedTuple):
    path: Path
    key: bytes
    record: bytes  # empty if the file has none
    size: int
    modified_ns: int

    @property
    def suits_every_client(self) -> bool:
        return len(self.record) == record_bytes(1)

    def entry_keys(self) -> list[bytes]:
        if self.suits_every_client:
            return [chunk_key(self.key)]
        if self.record:
            return [value_key(self.key + Part.PAYLOAD), value_key(self.key + Part.RECORD)]
        return [value_key(self.key)]

    def rival_keys(self) -> list[bytes]:
        """Of what a client may have put under its key."""
        keys = self.key, self.key + Part.PAYLOAD
        return [slot + digest_of(key) for key in keys for slot in (*LM_SLOTS, *RESP_SLOTS)]

    def read_entries(self) -> list[bytearray]:
        """The bytes for each of `entry_keys`."""
        nbytes = self.size - len(self.record)
        trailer = trailer_of(self.record if self.suits_every_client else b"")
        entry = bytearray(nbytes + len(trailer))
        entry[nbytes:] = trailer
        with _open(self.path) as file:
            record = file.read(len(self.record))
            count = file.readinto(memoryview(entry)[:nbytes])  # type: ignore[attr-defined]
            if record != self.record or count != nbytes or file.read(1):
                raise SkippedError("it changed during the import")
        if self.record and not self.suits_every_client:
            return [entry, bytearray(self.record + trailer)]
        return [entry]


def _open(path: Path) -> BinaryIO:
    """Leaves even the time of access alone, where the kernel lets this user."""
    is_allowed = os.geteuid() == path.stat().st_uid
    extra = os.O_NONBLOCK | (getattr(os, "O_NOATIME", 0) if is_allowed else 0)
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | extra))


def inspect(path: Path, *, raw: bool) -> ChunkFile:
    """Raises SkippedError or OSError. With `raw`, a file need not start with a record."""
    if not path.is_file():
        raise SkippedError("it is a folder" if path.is_dir() else "it is not a regular file")
    if path.suffix != ".data":
        is_partial = path.suffix == ".tmp"
        raise SkippedError("its write never ended" if is_partial else "it is not a .data file")
    key, facts = os.fsencode(path.stem).replace(b"-SEP-", b"/"), path.stat()
    if not (multiprocess := _MULTIPROCESS_KEY.fullmatch(key)) and not _ENGINE_KEY.fullmatch(key):
        raise SkippedError("its name is not one of LMCache's keys")
    if not 0 < facts.st_size <= MAX_LENGTH:
        raise SkippedError("it is over 1 GiB" if facts.st_size else "it is empty")
    if multiprocess:
        key, record = multiprocess[1] + multiprocess[2], b""
    else:
        with _open(path) as file:
            record = leading_record(file.read(record_bytes(MAX_GROUPS)), facts.st_size)
        if not record and not raw:
            raise SkippedError(
                "it does not start with a record. If save_chunk_meta was off, pass --raw"
            )
    return ChunkFile(path, key, record, facts.st_size, facts.st_mtime_ns)


def leading_record(head: bytes, file_bytes: int) -> bytes:
    """Empty if there is none. A record ends with the group that completes its length."""
    described = 0
    for stop in range(record_bytes(1), len(head) + 1, GROUP.size):
        try:
            group = RemoteMetadata.deserialize(head[: HEAD.size] + head[stop - GROUP.size : stop])
        except LayoutError:
            break
        described += group.described_bytes
        if not group.described_bytes or described > group.length:
            break
        if described == group.length:
            if file_bytes != stop + described:
                how = "shorter" if file_bytes < stop + described else "longer"
                raise SkippedError(f"it is {how} than its record says")
            return head[:stop]
    return b""
