"""Lists of block numbers, checked before any of them becomes an address."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import BlockError, LimitError
from kvferry.native.jit import INT, INTS, INTS_OUT, Ints, kernel

MAX_BLOCKS = 1 << 22

Blocks = Sequence[int] | NDArray[np.integer[Any]]


@kernel(INTS, INT, INTS_OUT)
def _copy_until_outside(blocks: Ints, limit: int, out: Ints) -> int:
    for index in range(len(blocks)):
        out[index] = blocks[index]
        if not 0 <= out[index] < limit:
            return index
    return len(blocks)


@kernel(INTS, INTS_OUT)
def _count_until_repeat(blocks: Ints, seen: Ints) -> int:
    """`seen` is scratch for a hash set of 64-block bitmaps: (group + 1, bits) pairs."""
    for slot in range(len(seen)):
        seen[slot] = 0
    mask = len(seen) // 2 - 1
    for index in range(len(blocks)):
        group, bit = (blocks[index] >> 6) + 1, 1 << (blocks[index] & 63)
        slot = (group * 0x2545F4914F6CDD1D >> 32) & mask
        while seen[2 * slot] != 0 and seen[2 * slot] != group:
            slot = (slot + 1) & mask
        if seen[2 * slot + 1] & bit:
            return index
        seen[2 * slot] = group
        seen[2 * slot + 1] |= bit
    return len(blocks)


def checked_blocks(blocks: Blocks, limit: int, what: str, unique_from: int | None = None) -> Ints:
    """A private copy of `blocks`, each of which is from 0 to below `limit`.

    From the position `unique_from` on, none may repeat.
    """
    given = _as_ints(blocks, what)
    out = np.empty(len(given), np.int64)
    if (index := _copy_until_outside(given, limit, out)) < len(out):
        raise BlockError(f"{what} has {out[index]}, but only 0 to {limit - 1} exist.")
    if unique_from is not None and len(rest := out[unique_from:]) > 1:
        groups = min(len(rest), limit // 64 + 1)
        scratch = np.empty(4 << groups.bit_length(), np.int64)
        if (index := _count_until_repeat(rest, scratch)) < len(rest):
            raise BlockError(f"{what} has {rest[index]} twice. Name each target block once.")
    return out


def _as_ints(blocks: Blocks, what: str) -> Ints:
    try:
        if len(blocks) > MAX_BLOCKS:
            raise LimitError(f"{what} has {len(blocks):,} blocks. Split it at {MAX_BLOCKS:,}.")
        if isinstance(blocks, list | tuple) and not (blocks and isinstance(blocks[0], bool)):
            return np.frombuffer(array.array("q", blocks), np.int64)
        given = np.asarray(blocks)
    except (TypeError, OverflowError) as error:
        raise BlockError(f"{what} must be a flat list of block numbers: {error}.") from None
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise BlockError(
            f"{what} must be a flat list of block numbers, not {given.dtype}{list(given.shape)}."
        )
    return np.ascontiguousarray(given, np.int64)


@kernel(INTS, INTS, INTS_OUT)
def _pick(blocks: Ints, positions: Ints, out: Ints) -> None:
    for index in range(len(positions)):
        out[index] = blocks[positions[index]]


def pick(blocks: Ints, positions: Ints) -> Ints:
    """`blocks[positions]` for checked positions. NumPy's own would let go of the GIL."""
    out = np.empty(len(positions), np.int64)
    _pick(blocks, positions, out)
    return out
