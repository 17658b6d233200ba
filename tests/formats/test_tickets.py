"""Agents' tickets and vLLM's manifests keep their released text."""

import pytest

from kvferry.cache.manifest import Endpoint, new_manifest, read_manifest
from kvferry.kv.layout import Shard
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape
from kvferry.transfer.ticket import Ticket, read_ticket, write_ticket
from tests.formats.pinned import load_pinned

TOKENS = {
    "unsigned": (),
    "signed": ("token-of-the-format-tests",),
    "signed twice": ("token-of-the-format-tests", "old-token-of-the-format-tests"),
}
ADDRESSES = "unix://@agent", "tcp://127.0.0.1:7000"
PROMPT_KEY = b"k" * 32


@pytest.mark.parametrize("signing", TOKENS)
def test_agent_ticket_matches_pinned_text(signing):
    ticket = Ticket(ADDRESSES, b"b" * 16, b"l" * 16, 30.0)
    text = write_ticket(ticket, TOKENS[signing])
    released_text = load_pinned("tickets", f"agent, {signing}", text)
    assert read_ticket(released_text, TOKENS[signing]) == ticket
    assert text == released_text


@pytest.mark.parametrize("signing", TOKENS)
def test_manifest_and_its_source_ticket_match_pinned_text(signing):
    tokens = TOKENS[signing]
    ranks = tuple((Part("attention", Shard((0, 1), 3 * rank, 3)),) for rank in range(2))
    manifest = new_manifest(
        Shape((Group(),), ranks),
        (Endpoint(ADDRESSES, b"0" * 16), Endpoint(ADDRESSES[1:], b"1" * 16)),
        {0: 16},
        secret=b"s" * 16,
        model=b"m" * 16,
        key=PROMPT_KEY,
        tokens=100,
        ttl_s=30.0,
    )
    released_text = load_pinned("tickets", f"manifest, {signing}", manifest.write(tokens))
    assert read_manifest(released_text, tokens) == manifest
    assert manifest.is_for(PROMPT_KEY)
    assert manifest.write(tokens) == released_text
    source_ticket = manifest.ticket(1, tokens)
    assert source_ticket == load_pinned("tickets", f"source, {signing}", source_ticket)
