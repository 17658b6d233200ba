"""Kernels for the chunks of a mailbox: a list in shared memory, in the order of their addresses.

Memory is an array of words, and a chunk is a header and then its bytes. Free space is whatever
lies between chunks. One store adds or removes a chunk, after its bytes have been copied, so a
process that dies at any moment leaves nothing half done and nothing to reclaim.
"""

from typing import Any

import numpy as np

from kvferry.native.intrinsics import LINE_BYTES, fence
from kvferry.native.jit import BYTES, INT, INTS, INTS_OUT, Bytes, Ints, helper, kernel
from kvferry.native.libc import memcpy, memset
from kvferry.native.shared_mutex import MUTEX_BYTES, lock, unlock
from kvferry.settings import MIB

MAX_CHUNKS = 16_384
ABSENT, LOCKED = 0, -1
HEADER_BYTES = LINE_BYTES

_NEXT, _NBYTES, _KEY_LOW, _KEY_HIGH, _GROUP, _PUT_NS, _DEADLINE_NS, _NOTE_BYTES = range(8)
EXPIRED = MUTEX_BYTES // 8  # the lock comes first, and then this count
PID_NAMESPACE = EXPIRED + 1  # the founder's
_HEAD = EXPIRED + 8  # a header with no bytes, which is always there
RESERVED_BYTES = 8 * _HEAD + HEADER_BYTES
_LONG_BYTES = 16 * MIB  # a shorter copy keeps the GIL


@helper
def _address(array: Any) -> Any:
    return np.int64(array.ctypes.data)


@helper
def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % LINE_BYTES


@helper
def _after(words: Ints, chunk: int, now_ns: int) -> int:
    """The next chunk, or 0. It removes those on the way that are past their deadline."""
    following = words[chunk + _NEXT]
    while following and words[following + _DEADLINE_NS] <= now_ns:
        following = words[chunk + _NEXT] = words[following + _NEXT]
        words[EXPIRED] += 1
    return int(following)


@helper
def _has_key(words: Ints, chunk: int, low: int, high: int) -> bool:
    return bool(words[chunk + _KEY_LOW] == low and words[chunk + _KEY_HIGH] == high)


@helper
def _before_key(words: Ints, low: int, high: int, now_ns: int, but: int) -> int:
    before = _HEAD
    while True:
        chunk = _after(words, before, now_ns)
        if not chunk:
            return 0
        if _has_key(words, chunk, low, high) and chunk != but:
            return before
        before = chunk


@helper
def _remove_after(words: Ints, before: int) -> None:
    if before:
        words[before + _NEXT] = words[words[before + _NEXT] + _NEXT]


@helper
def _end_of(words: Ints, chunk: int) -> int:
    return int(chunk + (HEADER_BYTES + words[chunk + _NBYTES]) // 8)


@kernel(INTS_OUT, *[INT] * 6, BYTES, INTS)
def add(
    words: Ints,
    low: int,
    high: int,
    group: int,
    now_ns: int,
    deadline_ns: int,
    by_ns: int,
    note: Bytes,
    parts: Ints,
) -> int:
    """Copies each (address, length) of `parts` and then `note`, each to the start of a line.

    Returns the bytes taken, ABSENT if there is no room, or LOCKED. It replaces the key's chunk.
    """
    base, nbytes = _address(words), _padded(len(note) + 1)
    for part in range(1, len(parts), 2):
        nbytes += _padded(parts[part])
    is_held, gil = lock(base, by_ns, nbytes > _LONG_BYTES)
    if not is_held:
        return LOCKED
    before, room, count, replaces = _HEAD, 0, 0, False
    while before:
        following = _after(words, before, now_ns)
        gap = (following or len(words)) - _end_of(words, before)
        if not room and 8 * gap >= HEADER_BYTES + nbytes:
            room = before
        replaces |= following != 0 and _has_key(words, following, low, high)
        before, count = following, count + 1
    if not room or count - replaces > MAX_CHUNKS:
        unlock(base, gil)
        return ABSENT
    chunk = _end_of(words, room)
    target = base + 8 * chunk + HEADER_BYTES
    for part in range(0, len(parts), 2):
        length = parts[part + 1]
        memcpy(target, parts[part], length)
        memset(target + length, 0, -length % LINE_BYTES)  # or an older chunk would show through
        target += _padded(length)
    memcpy(target, _address(note), len(note))
    memset(target + len(note), 0, _padded(len(note) + 1) - len(note))
    words[chunk + _NEXT], words[chunk + _NBYTES] = words[room + _NEXT], nbytes
    words[chunk + _KEY_LOW], words[chunk + _KEY_HIGH], words[chunk + _GROUP] = low, high, group
    words[chunk + _PUT_NS], words[chunk + _DEADLINE_NS] = now_ns, deadline_ns
    words[chunk + _NOTE_BYTES] = len(note)
    fence()
    words[room + _NEXT] = chunk
    if replaces:
        _remove_after(words, _before_key(words, low, high, now_ns, chunk))
    unlock(base, gil)
    return nbytes


@kernel(INTS_OUT, *[INT] * 4, BYTES)
def take(
    words: Ints, low: int, high: int, now_ns: int, by_ns: int, target: Bytes
) -> tuple[int, int, int, int]:
    """A chunk's size (or ABSENT, or LOCKED), its note's start and stop, and when it was put.

    If `target` has just that size, the chunk is copied there and removed.
    """
    base = _address(words)
    is_held, gil = lock(base, by_ns, len(target) > _LONG_BYTES)
    if not is_held:
        return LOCKED, 0, 0, 0
    found = ABSENT, 0, 0, 0
    before = _before_key(words, low, high, now_ns, 0)
    if before:
        chunk = words[before + _NEXT]
        nbytes, note_bytes = words[chunk + _NBYTES], words[chunk + _NOTE_BYTES]
        note = nbytes - _padded(note_bytes + 1)
        found = nbytes, note, note + note_bytes, words[chunk + _PUT_NS]
        if nbytes == len(target):
            memcpy(_address(target), base + 8 * chunk + HEADER_BYTES, nbytes)
            _remove_after(words, before)
    unlock(base, gil)
    return found


@kernel(INTS_OUT, *[INT] * 5)
def sweep(
    words: Ints, low: int, high: int, group: int, now_ns: int, by_ns: int
) -> tuple[int, int, int]:
    """Removes the key's chunk and the group's. Counts chunks (or LOCKED), bytes and expiries."""
    base = _address(words)
    is_held, gil = lock(base, by_ns, False)
    if not is_held:
        return LOCKED, 0, 0
    before, count, nbytes = _HEAD, 0, 0
    chunk = _after(words, before, now_ns)
    while chunk:
        if _has_key(words, chunk, low, high) or (group and words[chunk + _GROUP] == group):
            _remove_after(words, before)
        else:
            before, count, nbytes = chunk, count + 1, nbytes + HEADER_BYTES + words[chunk + _NBYTES]
        chunk = _after(words, before, now_ns)
    expired = words[EXPIRED]
    unlock(base, gil)
    return count, nbytes, expired
