import msgspec
import pytest
from msgspec.structs import replace

from kvferry.cache import manifest
from kvferry.cache.manifest import Endpoint, new_manifest, read_manifest
from kvferry.errors import LayoutError, TicketError
from kvferry.kv.layout import Shard
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape
from kvferry.transfer.ticket import Ticket, read_ticket, seal

LOW, HIGH, BOTH = Shard((0, 1), 0, 2), Shard((0, 1), 2, 2), Shard((0, 1), 0, 4)
MODEL, TOKEN = b"m" * 16, "a token for these tests"
ENDPOINTS = tuple(Endpoint((f"unix://@rank{rank}",), bytes([rank]) * 16) for rank in range(2))


def shape(*shards, name="recent", block_tokens=16):
    ranks = tuple((Part("all", shard), Part(name, shard, group=1)) for shard in shards)
    return Shape((Group(), Group("window", 16, block_tokens)), ranks)


def made(secret=b"s" * 16):
    options = {"secret": secret, "model": MODEL, "key": b"prompt", "tokens": 100, "ttl_s": 30.0}
    return new_manifest(shape(LOW, HIGH), ENDPOINTS, {0: 0, 1: 80}, **options)


@pytest.mark.parametrize("token", [(), (TOKEN,)])
def test_a_manifest_comes_back_with_a_ticket_for_each_source(token):
    back = read_manifest(made().write(token), token)
    assert back == made()
    assert [read_ticket(back.ticket(number, token), token) for number in range(4)] == [
        Ticket(ENDPOINTS[rank].addresses, ENDPOINTS[rank].boot, back.lease(number), 30)
        for number, rank in enumerate([0, 0, 1, 1])
    ]


def test_no_two_sources_or_hand_offs_share_a_lease():
    assert len({each.lease(n) for each in (made(), made(b"t" * 16)) for n in range(4)}) == 8


def test_a_manifest_knows_its_prompt_but_does_not_show_it():
    assert (made().is_for(b"prompt"), made().is_for(b"other")) == (True, False)
    assert made().prompt != made(b"t" * 16).prompt


def test_a_part_is_gathered_from_the_sources_of_its_name():
    assert made().shares(Part("recent", BOTH), 0) == [(1, LOW), (3, HIGH)]
    assert made().shares(Part("all", HIGH), 0) == [(2, HIGH)]


@pytest.mark.parametrize(
    ("model", "theirs", "error", "text"),
    [
        (bytes(16), shape(BOTH), TicketError, "other weights"),
        (MODEL, shape(BOTH, name="fp8"), LayoutError, "needs fp8. The other has recent"),
        (MODEL, shape(Shard((1, 2), 0, 4)), LayoutError, "No holder has layer 2"),
        (MODEL, shape(BOTH, block_tokens=64), LayoutError, "too little of recent"),
    ],
)
def test_an_engine_that_does_not_fit_is_told_why(model, theirs, error, text):
    with pytest.raises(error, match=text):
        made().check_fits(model, theirs, 0)


def test_larger_blocks_fit_once_the_engine_has_what_was_not_kept():
    made().check_fits(MODEL, shape(BOTH), 0)
    made().check_fits(MODEL, shape(BOTH, block_tokens=128), 80)
    with pytest.raises(LayoutError, match="too little"):
        made().check_fits(MODEL, shape(BOTH, block_tokens=128), 79)


def test_damaged_manifests():
    text = made().write(())
    cut = [text[:length] for length in range(len(text))]
    for bad in [None, 7, text.encode(), text + "é", made().ticket(0, ()), *cut]:
        with pytest.raises(TicketError, match="damaged"):
            read_manifest(bad, ())


def test_a_manifest_that_was_not_signed_with_the_token_is_refused():
    signature = made().write((TOKEN,)).rpartition(".")[2]
    altered = f"{replace(made(), tokens=99).write(())}.{signature}"
    for bad in (made().write(()), made().write(("another token",)), altered):
        with pytest.raises(TicketError, match="another token"):
            read_manifest(bad, (TOKEN,))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("endpoints", ENDPOINTS[:1]),
        ("names", ["all"]),
        ("layer_lists", []),
        ("secret", b"short"),
        ("ttl_s", float("nan")),
        ("sources", [(-1, 0, 0, 0, 1, 0)]),
        ("sources", [(0, 0, 0, 0, manifest.MAX_HEADS + 1, 0)]),
        ("sources", [(0, 0, 0, 0, 1, 0)] * (manifest.MAX_SOURCES + 1)),
        ("names", ["all", "x" * manifest.MAX_MANIFEST_CHARS]),
    ],
)
def test_a_signature_does_not_excuse_impossible_or_oversized_content(name, value):
    def read(fields):
        return read_manifest(seal("kvh1", list(fields.values()), (TOKEN,)), (TOKEN,))

    fields = msgspec.structs.asdict(made())
    assert read(fields) == made()
    with pytest.raises(TicketError, match="damaged"):
        read(fields | {name: value})
