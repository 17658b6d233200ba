"""The learned policy beside LRU, on seeded workloads."""

import numpy as np
import pytest

from kvferry.simulation.policies import store_hits
from kvferry.store.memory_tier import MemoryTier
from kvferry.store.messages import pack_keys
from kvferry.store.tables import UNIT_BYTES
from tests.support.workloads import NAMES, workload


def gain(prompts, capacity):
    return store_hits(prompts, capacity, learns=True) / store_hits(prompts, capacity, learns=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_is_no_worse_than_lru(name):
    prompts = workload(name, 12_000, seed=1)
    assert min(gain(prompts, capacity) for capacity in (1000, 4000)) >= 0.98


def test_it_learns_which_conversations_go_on():
    assert gain(workload("conversations", 4000), 1500) > 1.3


@pytest.mark.slow
def test_it_learns_from_a_sample_of_short_blocks_too():
    prompts = [
        (prompt[:, None] * 64 + np.arange(64)).ravel() for prompt in workload("conversations", 4000)
    ]
    assert gain(prompts, 1500 * 64) > 1.3


def test_a_block_never_outlasts_its_prefix():
    tier, seen = MemoryTier(600 * UNIT_BYTES, seed=0), []
    for step, prompt in enumerate(workload("sudden_shifts", 2400)):
        seen.append(keys := pack_keys(0, map(str, prompt)))
        pins = tier.reserve(keys, np.zeros(len(prompt), np.int64))
        tier.publish(pins)
        tier.unpin(pins)
        for earlier in seen[-200:] if step % 50 == 0 else ():
            assert b"\0\1" not in tier.contains(earlier)
    assert tier._tables.lessons.any()
