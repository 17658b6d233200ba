"""Which nodes hold a key: weighted rendezvous hashing, which needs no state but the list.

Each node draws a time for the key from an exponential distribution whose rate is its capacity,
and the earliest win. So a node's share is exactly its share of the capacity, and adding or
removing one changes no other's draw.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvferry.cluster.messages import Card
from kvferry.native.jit import (
    BOOL,
    BYTES,
    INT,
    INT_ROWS,
    INT_ROWS_OUT,
    INTS,
    INTS_OUT,
    Bytes,
    Floats,
    Ints,
    array,
    helper,
    kernel,
)
from kvferry.native.libc import memcpy
from kvferry.native.xxh3 import xxh3
from kvferry.store.messages import Keys

_BYTES_OUT = array(np.uint8, writable=True)
_ODD, _ODDER = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Placed(NamedTuple):
    owners: Ints  # a row for each key: the first tier if there is one, then its replicas by rank
    hashes: Ints


class Placement:
    """Nodes go by their positions in `cards`."""

    def __init__(self, cards: Sequence[Card], replicas: int, first_tier: int | None = None) -> None:
        self._seeds = np.frombuffer(b"".join(card.id[:8] for card in cards), "<i8")
        self._means = np.array([1 / card.capacity_bytes for card in cards])
        self._is_even = len({card.capacity_bytes for card in cards}) == 1
        self._first_tier = -1 if first_tier is None else first_tier
        self._replicas = replicas

    def place(self, keys: Keys) -> Placed:
        count = len(keys.lengths)
        owners = np.empty((count, self._replicas + (self._first_tier >= 0)), np.int64)
        hashes = np.empty(count, np.int64)
        _hash(keys.namespace, _bytes(keys.lengths), _bytes(keys.data), hashes)
        _rank(hashes, self._seeds, self._means, self._is_even, self._first_tier, owners)
        return Placed(owners, hashes)

    def split(self, keys: Keys, owners: Ints) -> tuple[dict[int, Keys], Ints]:
        """Each owner's keys, in their order; and for each cell of `owners`, its place in those."""
        lengths = np.empty(owners.size, np.uint8)
        data = np.empty(len(keys.data) * owners.shape[1], np.uint8)
        ends, places = np.empty((len(self._seeds), 3), np.int64), np.empty_like(owners)
        used = _split(_bytes(keys.lengths), _bytes(keys.data), owners, lengths, data, ends, places)
        shares, start, offset = {}, 0, 0
        for node, stop, end in ends[:used].tolist():
            shares[node] = Keys(
                keys.namespace, lengths[start:stop].tobytes(), data[offset:end].tobytes()
            )
            start, offset = stop, end
        return shares, places


def _bytes(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


@kernel(INT, BYTES, BYTES, INTS_OUT)
def _hash(namespace: int, lengths: Bytes, data: Bytes, out: Ints) -> None:
    address = np.int64(data.ctypes.data)
    for index in range(len(lengths)):
        out[index] = xxh3(address, lengths[index], namespace)
        address += lengths[index]


@helper
def _uniform(key_hash: int, seed: int) -> float:
    """From 0 up to 1, by SplitMix64's mixer."""
    word = np.uint64(key_hash ^ seed)
    word = (word ^ (word >> np.uint64(30))) * _ODD
    word = (word ^ (word >> np.uint64(27))) * _ODDER
    return float(np.int64(word >> np.uint64(11))) * 2.0**-53


@kernel(INTS, INTS, array(np.float64), BOOL, INT, INT_ROWS_OUT)
def _rank(
    hashes: Ints, seeds: Ints, means: Floats, is_even: bool, first_tier: int, owners: Ints
) -> None:
    first, last = int(first_tier >= 0), owners.shape[1] - 1
    times = np.empty(last + 1)
    for index in range(len(hashes)):
        owners[index, 0] = first_tier
        for rank in range(last + 1):
            times[rank] = np.inf
        latest = np.inf
        for node in range(len(seeds)):
            draw = _uniform(hashes[index], seeds[node])
            # The time is at least this, and among equals it has the same order.
            time = draw * means[node]
            if time < latest and not is_even:
                time = -math.log1p(-draw) * means[node]
            if time < latest:
                rank = last
                while rank > first and time < times[rank - 1]:
                    times[rank], owners[index, rank] = times[rank - 1], owners[index, rank - 1]
                    rank -= 1
                times[rank], owners[index, rank] = time, node
                latest = times[last]


@kernel(BYTES, BYTES, INT_ROWS, _BYTES_OUT, _BYTES_OUT, INT_ROWS_OUT, INT_ROWS_OUT)
def _split(
    lengths: Bytes,
    data: Bytes,
    owners: Ints,
    out_lengths: Bytes,
    out_data: Bytes,
    ends: Ints,
    places: Ints,
) -> int:
    """A counting sort. `ends` gets each node that has keys, and where they and their bytes end."""
    cursors = np.zeros((len(ends), 2), np.int64)
    for index in range(len(lengths)):
        for rank in range(owners.shape[1]):
            if not rank or owners[index, rank] != owners[index, 0]:  # a first tier is asked once
                cursors[owners[index, rank], 0] += 1
                cursors[owners[index, rank], 1] += lengths[index]
    used = stop = end = 0
    for node in range(len(ends)):
        count, nbytes = cursors[node, 0], cursors[node, 1]
        cursors[node, 0], cursors[node, 1] = stop, end
        stop, end = stop + count, end + nbytes
        ends[used, 0], ends[used, 1], ends[used, 2] = node, stop, end
        used += count > 0
    source = np.int64(data.ctypes.data)
    for index in range(len(lengths)):
        length = np.int64(lengths[index])
        for rank in range(owners.shape[1]):
            node = owners[index, rank]
            if rank and node == owners[index, 0]:
                places[index, rank] = places[index, 0]
                continue
            place = places[index, rank] = cursors[node, 0]
            out_lengths[place] = length
            memcpy(np.int64(out_data.ctypes.data) + cursors[node, 1], source, length)
            cursors[node, 0] += 1
            cursors[node, 1] += length
        source += length
    return used
