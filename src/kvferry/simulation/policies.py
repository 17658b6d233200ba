"""The blocks that each policy would have served, for a list of prompts."""

import heapq
from collections.abc import Sequence

import numpy as np

from kvferry.native.jit import Ints
from kvferry.store.memory_tier import MemoryTier
from kvferry.store.messages import Keys
from kvferry.store.tables import UNIT_BYTES

_NEVER = np.iinfo(np.int64).max


def store_hits(prompts: Sequence[Ints], capacity_blocks: int, *, learns: bool) -> int:
    """Each prompt is looked up and then saved, as by an engine, with a tiny entry for a block."""
    if not capacity_blocks:
        return 0
    tier, hits = MemoryTier(capacity_blocks * UNIT_BYTES, learns=learns, seed=0), 0
    for blocks in prompts:
        keys = Keys(0, bytes([blocks.itemsize]) * len(blocks), blocks.tobytes())
        hits += (tier.contains(keys, refresh=True) + b"\0").index(0)
        pins = tier.reserve(keys, np.zeros(len(blocks), np.int64))
        tier.publish(pins)
        tier.unpin(pins)
    return hits


def optimal_hits(prompts: Sequence[Ints], capacity_blocks: int) -> int:
    """Belady's rule: knowing the future, keep what is needed soonest."""
    uses = np.concatenate([np.empty(0, np.int64), *prompts])
    order = np.argsort(uses, kind="stable")
    following = np.full(len(uses), _NEVER)
    repeats = uses[order[1:]] == uses[order[:-1]]
    following[order[:-1][repeats]] = order[1:][repeats]
    # A held block is known by its next use, which for a prefix comes before its tail's.
    held: set[int] = set()
    latest_first: list[int] = []
    hits = start = 0
    for blocks in prompts:
        stop = start + len(blocks)
        hits += next((at for at in range(start, stop) if at not in held), stop) - start
        held.difference_update(range(start, stop))
        for at in following[start:stop].tolist():
            if stop <= at < _NEVER:
                held.add(at)
                heapq.heappush(latest_first, -at)
        while len(held) > capacity_blocks:
            held.discard(-heapq.heappop(latest_first))
        start = stop
    return hits
