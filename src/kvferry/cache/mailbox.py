"""Chunks on their way between the processes of one host. Each is read once, or expires."""

import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from kvferry.cache import chunk_list
from kvferry.cache.chunk_list import ABSENT, HEADER_BYTES, LOCKED, MAX_CHUNKS, RESERVED_BYTES
from kvferry.cache.commons import Commons
from kvferry.errors import AuthError, EntryTooLargeError, LimitError
from kvferry.memory.arena import Arena, Mapping
from kvferry.memory.headroom import headroom, require_headroom
from kvferry.native import shared_mutex
from kvferry.native.intrinsics import LINE_BYTES
from kvferry.native.jit import Bytes
from kvferry.settings import GIB, MIB, Settings, format_size
from kvferry.transfer.channel import timeout_error

DEFAULT_TTL_S = 600.0
_WARM_BYTES = 32 * MIB  # chunks take the lowest room that fits, so the rest is seldom touched
_FULL_RETRY_S = 0.0005
_NOWHERE = np.empty(0, np.uint8)
_WORDS = struct.Struct("<qq")


class Parcel:
    """Buffers to send as one chunk. They are not copied until then."""

    def __init__(self) -> None:
        self.parts: list[int] = []
        self.nbytes = 0
        self._owners: list[object] = []

    def add(self, address: int, nbytes: int, owner: object) -> int:
        """Returns where the reader will find it in the chunk's data."""
        offset = self.nbytes
        self.parts += address, nbytes
        self.nbytes += nbytes + -nbytes % LINE_BYTES
        self._owners.append(owner)
        return offset


class Chunk(NamedTuple):
    note: memoryview
    data: Bytes  # the reader's own copy
    waited_ms: float


def budget_of(settings: Settings) -> int:
    if settings.memory is None:
        return max(MIB, min(GIB, headroom().nbytes // 4))
    require_headroom(settings.memory, "A budget", "Lower `memory`, or raise the limit.")
    return settings.memory


class Mailbox:
    """Thread-safe. All that have one name and namespace are the same, with the first's budget.

    A call raises PeerTimeoutError if another process is frozen in the middle of one of its own.
    """

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._timeout_ns = name, int(settings.timeout_s * 1e9)
        self._ttl_ns = int((settings.ttl_s or DEFAULT_TTL_S) * 1e9)
        # The number is the version of the memory's format.
        place = repr(("mailbox", 1, settings.namespace, name))
        self._commons = Commons(place, settings, lambda: _new_arena(budget_of(settings)))
        self._words = np.asarray(_Words(self._commons.memory))
        self.budget_bytes = self._words.nbytes
        # The lock knows its holder by thread id, so a namesake's death would open it.
        if self._words[chunk_list.PID_NAMESPACE] != _pid_namespace():
            self.close()
            raise AuthError(
                f"The other side of {name} is in another pid namespace. "
                "Run both in one container, or give their pod shareProcessNamespace: true."
            )

    @property
    def expired_chunks(self) -> int:
        return int(self._words[chunk_list.EXPIRED])

    def put(self, key: str, group: str, note: bytes, parcel: Parcel) -> int:
        """Waits for room, up to the timeout, and then raises LimitError. Returns the size."""
        least = parcel.nbytes + len(note) + HEADER_BYTES + LINE_BYTES
        if least > self.budget_bytes - RESERVED_BYTES:
            raise EntryTooLargeError(
                f"A chunk of {format_size(least)} does not fit in the whole budget of "
                f"{self._name}, {format_size(self.budget_bytes)}. Raise `memory`."
            )
        names = *_digest(key), _digest(group)[0]
        content = np.frombuffer(note, np.uint8), np.array(parcel.parts, np.int64)
        by = (now := time.monotonic_ns()) + self._timeout_ns
        while not (
            size := chunk_list.add(self._words, *names, now, now + self._ttl_ns, by, *content)
        ):
            if now > by:
                held = self.status()
                raise LimitError(
                    f"Unread chunks leave {self._name} no gap for one of {format_size(least)}. "
                    f"There are {held['chunks']:,} of at most {MAX_CHUNKS:,}, in "
                    f"{format_size(held['used_bytes'])} of {format_size(self.budget_bytes)}. See "
                    "whether its reader is alive, raise `memory` or `timeout_s`, or lower `ttl_s`."
                )
            time.sleep(_FULL_RETRY_S)
            now = time.monotonic_ns()
        return self._checked(size)

    def take(self, key: str, by_ns: int | None = None) -> Chunk | None:
        """Does not wait for the chunk to be put. It waits for another's copy only until `by_ns`."""
        low, high = _digest(key)
        data = _NOWHERE
        while True:  # the first round learns the size
            now = time.monotonic_ns()
            by = now + self._timeout_ns if by_ns is None else by_ns
            size, start, stop, put_ns = chunk_list.take(self._words, low, high, now, by, data)
            if self._checked(size) == ABSENT:
                return None
            if size == len(data):
                return Chunk(data.data[start:stop], data, max(now - put_ns, 0) / 1e6)
            data = np.empty(size, np.uint8)

    def waited_ms(self, key: str) -> float | None:
        now = time.monotonic_ns()
        found = chunk_list.take(self._words, *_digest(key), now, now + self._timeout_ns, _NOWHERE)
        return None if self._checked(found[0]) == ABSENT else max(now - found[3], 0) / 1e6

    def discard(self, key: str, group: str | None = None) -> None:
        self._sweep(_digest(key), 0 if group is None else _digest(group)[0])

    def status(self) -> dict[str, int]:
        counts = zip(("chunks", "used_bytes", "expired"), self._sweep((0, 0), 0), strict=True)
        return dict(counts, budget_bytes=self.budget_bytes)

    def close(self) -> None:
        """Unread chunks stay, for as long as another process has the mailbox open."""
        self._commons.close()

    def _sweep(self, key: Sequence[int], group: int) -> tuple[int, int, int]:
        now = time.monotonic_ns()
        counts = chunk_list.sweep(self._words, key[0], key[1], group, now, now + self._timeout_ns)
        self._checked(counts[0])
        return counts

    def _checked(self, result: int) -> int:
        if result == LOCKED:
            raise timeout_error(f"A process that uses {self._name}", self._timeout_ns / 1e9)
        return result


class _Words:
    def __init__(self, memory: Mapping) -> None:
        self._memory = memory  # an array of this keeps it mapped
        shape, data = (memory.nbytes // 8,), (memory.address, False)
        self.__array_interface__ = {"shape": shape, "typestr": "<i8", "data": data}


def _new_arena(nbytes: int) -> Arena:
    arena = Arena(nbytes)
    arena.populate(_WARM_BYTES)
    shared_mutex.initialize(arena.address)
    np.asarray(_Words(arena))[chunk_list.PID_NAMESPACE] = _pid_namespace()
    return arena


def _pid_namespace() -> int:
    return Path("/proc/self/ns/pid").stat().st_ino


def _digest(name: str) -> tuple[int, int]:
    return _WORDS.unpack(blake3(name.encode(errors="surrogatepass")).digest(16))
