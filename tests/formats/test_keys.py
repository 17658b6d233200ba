"""Key derivation and cluster placement give their released results."""

import numpy as np
import pytest

from kvferry.cluster.clears import Clears
from kvferry.cluster.messages import Card, Mark
from kvferry.cluster.placement import Placement
from kvferry.kv.keys import Chain, Identity, Media
from kvferry.store.messages import namespace_id, pack_keys
from tests.formats.pinned import load_pinned, load_pinned_bytes

IDENTITY = Identity(
    weights=b"weights",
    config=b"config",
    kv_dtype="bfloat16",
    kv_scales=b"scales",
    adapter=b"adapter",
    group="replayed",
    salt="salt",
)
CHAIN_OPTIONS = {
    "text": {},
    "media": {"media": [Media(3, 20, b"image")]},
    "embeddings": {"embeddings": np.arange(40, dtype="<f4").reshape(20, 2)},
    "lookahead": {"lookahead": 1},
}


@pytest.mark.parametrize("name", CHAIN_OPTIONS)
def test_chain_matches_pinned_keys(name):
    chain = Chain(IDENTITY, range(40), **CHAIN_OPTIONS[name])
    keys = [key.hex() for key in chain.keys(chain.tokens)]
    assert keys == load_pinned("keys", f"chain with {name}", keys)


@pytest.mark.parametrize("capacities", [(1, 1, 1, 1), (1, 2, 3, 4)], ids=["equal", "unequal"])
def test_placement_matches_pinned_owners(capacities):
    cards = [Card(bytes([index]) * 16, size << 30, 2) for index, size in enumerate(capacities)]
    keys = pack_keys(namespace_id("tenant"), [f"key{index}" for index in range(32)])
    rows = Placement(cards, 2).place(keys).owners
    owners = " ".join(f"{primary}{replica}" for primary, replica in rows)
    assert owners == load_pinned("keys", f"owners with capacities {capacities}", owners)


def test_digest_of_clears_matches_pinned_bytes():
    marks = Mark(b"b" * 16, 5, None), Mark(b"a" * 16, 3, 9), Mark(b"a" * 16, 4, 8)
    digest = Clears("name", marks).stamp
    assert digest == load_pinned_bytes("keys", "digest of clears", digest)
