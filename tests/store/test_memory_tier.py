"""The index and the allocator, against a naive model, with every invariant checked."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvferry.kv.spans import join, shift
from kvferry.memory.copy import copy
from kvferry.memory.parallel import Control
from kvferry.settings import KIB, MIB
from kvferry.store.memory_tier import MemoryTier
from kvferry.store.messages import MISSING, pack_keys
from tests.support.agents import random_bytes

BUDGET = 512 * KIB

key_lists = st.lists(st.sampled_from("abcdefghijklmnop"), max_size=6)
sizes = st.sampled_from([0, 1, 64, 65, 5000, 64 * KIB, 100_001, 300 * KIB, BUDGET])


def move(tier, pins, data, *, inward):
    outside = join(np.array([data.ctypes.data]), np.array([len(data)]))
    inside = shift(pins.spans, tier.arena.address)
    copy(*((outside, inside) if inward else (inside, outside)), Control())


def put(tier, keys, size):
    pins = tier.reserve(pack_keys(0, keys), np.full(len(keys), size))
    tier.publish(pins)
    tier.unpin(pins)
    return pins


class TierMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.tier = MemoryTier(BUDGET, quotas={0: BUDGET})
        self.values = {}  # what each key must hold, if it is present
        self.writes, self.reads, self.seed = [], [], 0

    def present(self, key):
        return self.tier.contains(pack_keys(0, [key])) == b"\1"

    @rule(keys=key_lists, data=st.data())
    def reserve(self, keys, data):
        wanted = np.array([data.draw(sizes) for _ in keys], np.int64)
        was_idle = not self.tier.status()["pinned_bytes"]
        after = data.draw(st.sampled_from([None, None, pack_keys(0, ["a"]), pack_keys(0, ["b"])]))
        pins = self.tier.reserve(pack_keys(0, keys), wanted, after=after)
        assert not was_idle or len(keys) != 1 or pins.sizes[0] != MISSING
        self.seed += 1
        lengths = pins.sizes.clip(0)
        content = random_bytes(lengths.sum(), self.seed)
        move(self.tier, pins, content, inward=True)
        written = zip(keys, pins.new_rows, np.split(content, np.cumsum(lengths)), strict=False)
        self.writes.append((pins, [(key, value) for key, is_new, value in written if is_new]))

    @precondition(lambda self: self.writes)
    @rule(index=st.integers(0, 9), commits=st.sampled_from([True, True, True, False]))
    def end_write(self, index, commits):
        pins, written = self.writes.pop(index % len(self.writes))
        if commits:
            self.values |= {key: value for key, value in written[::-1] if not self.present(key)}
            self.tier.publish(pins)
            assert all(self.present(key) for key, _ in written)
        self.tier.unpin(pins)

    @rule(keys=key_lists)
    def pin(self, keys):
        pins = self.tier.pin(pack_keys(0, keys))
        expected = [self.values[key].tobytes() for key in keys if self.present(key)]
        self.reads.append((pins, b"".join(expected)))

    @precondition(lambda self: self.reads)
    @rule(index=st.integers(0, 9))
    def end_read(self, index):
        pins, expected = self.reads.pop(index % len(self.reads))
        seen = np.zeros(len(expected), np.uint8)
        move(self.tier, pins, seen, inward=False)
        assert seen.tobytes() == expected
        self.tier.unpin(pins)

    @rule(keys=key_lists)
    def delete(self, keys):
        self.tier.delete(pack_keys(0, keys))
        assert not any(map(self.present, keys))

    @invariant()
    def extents_tile_the_arena(self):
        tables = self.tier._tables
        row, offset, used, was_free = 1, 0, 0, False
        while row:
            extent = tables.extents[row]
            assert extent["offset"] == offset
            assert not (was_free and extent["is_free"])
            offset, was_free, row = offset + extent["size"], extent["is_free"], extent["after"]
            used += 0 if was_free else extent["size"]
        assert (offset, used) == (BUDGET, self.tier.status()["used_bytes"])

    @invariant()
    def chains_have_no_loops_and_count_their_children(self):
        entries = self.tier._tables.entries
        rows = np.flatnonzero(entries["visible"] | (entries["pins"] > 0))
        parents = {
            row: entries["parent"][row]
            for row in rows
            if entries["parent"][row]
            and entries["serial"][entries["parent"][row]] == entries["parent_serial"][row]
        }
        for row in rows:
            assert entries["children"][row] == list(parents.values()).count(row)
            ancestor = row
            for _ in rows:
                ancestor = parents.get(ancestor)
            assert ancestor is None

    def teardown(self):
        while self.writes:
            self.end_write(0, True)
        self.pin([*self.values])
        while self.reads:
            self.end_read(0)
        self.tier.clear(None)
        status = self.tier.status()
        assert (status["used_bytes"], status["pinned_bytes"], status["entries"]) == (0, 0, 0)
        assert self.tier.quota_bytes() == {0: 0}


TestTierMachine = TierMachine.TestCase
TestTierMachine.settings = settings(max_examples=100, stateful_step_count=50)


def test_a_large_entry_among_tiny_ones_evicts_little_more_than_its_size():
    tier, keys = MemoryTier(4 * MIB), [str(index) for index in range(65_536)]
    put(tier, keys, 64)
    tier.unpin(tier.pin(pack_keys(0, np.random.default_rng(0).permutation(keys).tolist())))
    put(tier, ["large"], MIB)
    assert tier.contains(pack_keys(0, ["large"])) == b"\1"
    assert tier.status()["used_bytes"] > 0.9 * tier.budget_bytes


def test_long_churn_with_mixed_sizes_stays_full_and_in_few_pieces():
    tier, random, pieces = MemoryTier(32 * MIB), np.random.default_rng(0), []
    for step in range(6000):
        size = int(2 ** random.uniform(6, 21))
        pins = put(tier, [f"{step}-{index}" for index in range(3)], size)
        assert (pins.sizes == size).all()
        pieces.append(len(pins.spans) / (3 + 3 * size / (64 * KIB)))
        if step > 200:
            assert 0.85 * tier.budget_bytes < tier.status()["used_bytes"] <= tier.budget_bytes
    assert np.mean(pieces[-1000:]) < 1


def test_pins_refuse_a_put_without_evicting_for_it():
    tier = MemoryTier(MIB)
    put(tier, ["pinned", "idle"], 400 * KIB)
    tier.pin(pack_keys(0, ["pinned"]))
    assert put(tier, ["large"], 700 * KIB).sizes[0] == MISSING
    assert tier.contains(pack_keys(0, ["pinned", "idle"])) == b"\1\1"


def test_the_index_grows_with_the_entries_and_not_with_the_batch():
    tier = MemoryTier(4 * KIB)
    put(tier, [str(index) for index in range(100_000)], 1)
    assert (tier.status()["entries"], len(tier._tables.entries)) == (64, 1024)
