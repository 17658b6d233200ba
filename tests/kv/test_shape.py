from msgspec.structs import replace

from kvferry.kv.layout import Shard
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape, shares_of

LOW, HIGH, BOTH = Shard((0, 1), 0, 2), Shard((0, 1), 2, 2), Shard((0, 1), 0, 4)
PART = Part("keys", LOW)


def key(part=PART, row=b"row", shard=LOW, **group):
    return part.piece_keys([row], Group(**group), shard)[0]


def test_a_piece_key_changes_with_all_that_decides_its_bytes():
    others = [key(row=b"other"), key(shard=HIGH), key(row_tokens=32)]
    others += [key(replace(PART, name="values")), key(replace(PART, cell_tokens=16))]
    assert len({key(), *others}) == 6


def test_an_engine_with_other_ranks_and_blocks_asks_for_the_same_piece():
    assert key(Part("keys", BOTH, group=3, block_pages=2), block_tokens=64) == key()


def test_replicas_count_once_and_rebuilt_groups_are_not_stored():
    high, rebuilt = Part("keys", HIGH), Part("draft", BOTH, group=1)
    ranks = (PART, rebuilt), (PART,), (high, rebuilt), (high,)
    shape = Shape((Group(), Group(is_stored=False)), ranks)
    assert shape.parts() == [PART, rebuilt, high]
    assert [shape.replicas(part) for part in shape.parts()] == [[0, 1], [0, 2], [2, 3]]
    assert shape.tilings() == {"keys": (LOW, HIGH)}


def test_shares_name_only_the_holders_that_are_needed():
    assert shares_of(BOTH, (LOW, HIGH)) == [(0, LOW), (1, HIGH)]
    assert shares_of(Shard((1,), 3, 1), (LOW, HIGH)) == [(1, Shard((1,), 3, 1))]


def test_receivers_spread_over_replicas():
    chosen = [shares_of(LOW, (BOTH, BOTH), receiver) for receiver in range(3)]
    assert chosen == [[(0, LOW)], [(1, LOW)], [(0, LOW)]]
