"""The classes and ages by which entries are told apart. What each is worth is learned."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from kvferry.native.jit import helper

# What the latest call that named a key was to it.
ADDED = 0  # a write that brought it
EXTENDED = 1  # a write that went on from its chain's end, as a conversation's next turn does
SHARED = 2  # a write of a chain that others branch from, as a system prompt's
READ = 3
ANCHORED = 4  # any call, for an entry that was put after another

KINDS, LEVELS, GROWTHS = 5, 6, 8
CLASSES = KINDS * LEVELS * GROWTHS
AGES = 72  # two for each doubling; the last is open

AGE_EDGES = np.array([0, 1, *((2 + at % 2) << (at // 2) for at in range(AGES - 1))], np.float64)


@helper
def _bits(count: int) -> int:
    return int(64 - leading_zeros(np.int64(count)))


@helper
def age_bin(age: int) -> int:
    if age < 2:
        return age
    bits = _bits(age)
    return min(AGES - 1, 2 * bits - 2 + (age >> (bits - 2) & 1))


@helper
def class_of_turn(kind: int, turn: int, added: int) -> int:
    """For a chain that has been extended `turn` times, lately by `added` keys."""
    level = turn if turn < 3 else min(LEVELS - 1, _bits(turn - 1) + 1)
    growth = min(GROWTHS - 1, (_bits(added) + 2) // 2 if added > 2 else min(added, 1))
    return (kind * LEVELS + level) * GROWTHS + growth


@helper
def class_of_uses(kind: int, uses: int) -> int:
    return (kind * LEVELS + min(LEVELS - 1, _bits(uses) - 1)) * GROWTHS


def _families() -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    kind, level, growth = np.indices((KINDS, LEVELS, GROWTHS)).reshape(3, -1)
    chain_kind = np.where(kind == EXTENDED, ADDED, kind)
    return np.array(
        [
            chain_kind,
            chain_kind * LEVELS + level,
            (chain_kind * 2 + (level > 0)) * GROWTHS + growth,
            kind,
            np.arange(CLASSES),
        ]
    )


# Ever finer ways to pool the classes. One with little evidence keeps the estimate of its pools.
FAMILIES = _families()
