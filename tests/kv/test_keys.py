import dataclasses
import itertools

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from kvferry import paged_kv
from kvferry.kv.keys import Chain, Identity, Media
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, cell_name

IDENTITY = Identity(weights=b"w", config=b"c", kv_dtype="float32")
TOKENS = list(range(100, 150))


def shared_blocks(one, other):
    count = min(one.tokens, other.tokens)
    return len(set(one.keys(count)) & set(other.keys(count)))


def test_keys_match_their_specification():
    def field(tag, value):
        return b"".join(len(part).to_bytes(8, "little") + part for part in (tag.encode(), value))

    values = {"adapter": b"", "config": b"c", "group": b"all", "kv_dtype": b"float32"}
    values |= {"kv_scales": b"", "salt": b"", "weights": b"w"}
    root = b"".join(field(*item) for item in values.items())
    key = blake3(root, derive_key_context="kvferry 1 root key").digest()
    for block in (TOKENS[:16], TOKENS[16:20]):
        ids = b"".join(token.to_bytes(8, "little") for token in block)
        key = blake3(field("tokens", ids), key=key).digest()
    assert Chain(IDENTITY, TOKENS).key(20) == key


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Identity)])
def test_each_part_of_the_identity_changes_every_key(name):
    changed = dataclasses.replace(IDENTITY, **{name: "other"})
    assert shared_blocks(Chain(IDENTITY, TOKENS), Chain(changed, TOKENS)) == 0


def test_bytes_cannot_slide_between_fields():
    assert dataclasses.replace(IDENTITY, adapter=b"ab").root() != (
        dataclasses.replace(IDENTITY, adapter=b"a", config=b"bc").root()
    )


def test_a_token_changes_its_block_and_all_after():
    other = [*TOKENS[:20], 7, *TOKENS[21:]]
    assert shared_blocks(Chain(IDENTITY, TOKENS), Chain(IDENTITY, other)) == 1


def test_a_partial_block_has_the_same_key_in_any_longer_prompt():
    long = Chain(IDENTITY, TOKENS)
    for length in range(51):
        assert Chain(IDENTITY, TOKENS[:length]).keys(length) == long.keys(length)
    assert len({long.key(length) for length in range(51)}) == 51


def test_media_count_by_content_from_their_first_token():
    def chain(digest):
        return Chain(IDENTITY, TOKENS, media=[Media(20, 40, digest)])

    assert shared_blocks(chain(b"cat"), chain(b"cat")) == 4
    assert shared_blocks(chain(b"cat"), chain(b"dog")) == 1
    assert chain(b"cat").key(20) == chain(b"dog").key(20)
    assert chain(b"cat").key(21) != chain(b"dog").key(21)


def test_caching_stops_before_unknown_media():
    chain = Chain(IDENTITY, TOKENS, media=[Media(20, 40, None)])
    assert chain.tokens == 20
    with pytest.raises(IndexError):
        chain.keys(21)


def test_embeddings_count_by_content():
    vectors = np.ones((40, 8), np.float32)
    changed = vectors.copy()
    changed[35, 3] = 2
    one, same, other = (Chain(IDENTITY, TOKENS, embeddings=x) for x in (vectors, +vectors, changed))
    assert (shared_blocks(one, same), shared_blocks(one, other)) == (4, 2)
    assert shared_blocks(one, Chain(IDENTITY, TOKENS)) == 0


def test_a_piece_is_addressed_by_layers_heads_and_encoding_but_not_by_arrangement():
    def key(shape=(2, 2, 16, 8), axes="block head token dim", layer=0, dtype="f2", **options):
        layout = paged_kv({layer: np.zeros(shape, dtype)}, axes, **options).layout
        return Part(cell_name(layout), layout.shard).piece_keys([b"block"], Group(), layout.shard)[
            0
        ]

    assert key() == key((9, 32, 2, 8), "block token head dim")
    others = key(layer=1), key(first_head=2), key((2, 1, 16, 8)), key(dtype="f4"), key(encoding="x")
    assert len({key(), *others}) == 6


@given(st.lists(st.integers(0, 50), max_size=5), st.integers(0, 20), st.sampled_from([b"x", None]))
def test_a_chain_grown_in_pieces_equals_one_made_at_once(cuts, lookahead, digest):
    options = {"media": [Media(10, 20, b"cat"), Media(36, 44, digest)], "lookahead": lookahead}
    options["embeddings"] = np.arange(24.0).reshape(24, 1)
    grown = Chain(IDENTITY, [], **options)
    for piece in np.split(TOKENS, sorted(cuts)):
        grown.append(piece)
        whole = Chain(IDENTITY, TOKENS[: grown.length], **options)
        assert grown.keys(grown.tokens) == whole.keys(whole.tokens)
    assert (grown.length, grown.tokens) == (50, (50 if digest else 36) - lookahead)


@pytest.mark.parametrize("lookahead", [0, 1, 16])
def test_many_keys_at_once_equal_those_asked_for_singly(lookahead):
    chain = Chain(IDENTITY, range(100), lookahead=lookahead)
    for start, stop, step in itertools.product((0, 5, 16, 32), (0, 64, 65, 85), (7, 16, 32)):
        ends = range(start, stop, step)
        assert chain.keys_at(ends) == [chain.key(end) for end in ends]
    with pytest.raises(IndexError):
        chain.keys_at(range(16, 113, 16))


@pytest.mark.parametrize("lookahead", [0, 1, 3, 16])
def test_a_key_depends_on_as_many_later_tokens_as_the_lookahead(lookahead):
    def key(tokens):
        return Chain(IDENTITY, tokens, lookahead=lookahead).key(16)

    deciding = [at for at in range(50) if key([*TOKENS[:at], 7, *TOKENS[at + 1 :]]) != key(TOKENS)]
    assert deciding == list(range(16 + lookahead))
    with pytest.raises(IndexError):
        key(TOKENS[: 15 + lookahead])
