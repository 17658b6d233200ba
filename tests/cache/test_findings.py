from kvferry.cache.findings import Seen, count_tokens, sources_of
from kvferry.kv.resuming import Group
from kvferry.store.messages import IN_BUCKET, IN_MEMORY, ON_DISK

M, D, B = IN_MEMORY, ON_DISK, IN_BUCKET


def test_a_token_counts_for_the_slowest_tier_of_its_pieces():
    group = Group(row_tokens=10)
    seen = [Seen(group, bytearray(rows)) for rows in ([M, D, D, D, M, B], [M, M, B, M, M, M])]
    tokens = count_tokens(sources_of(seen, 100), 100, 155)
    assert tokens == {"memory": 20, "disk": 20, "bucket": 15}
