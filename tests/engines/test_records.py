"""Each prompt token has exactly one outcome."""

import json
import logging

import pytest

import kvferry
from kvferry.cache import pieces
from kvferry.engines.transformers import PrefixCache
from kvferry.settings import KIB
from tests.support.disk import damage, push_out, running
from tests.support.models import joined, left_pad, prompt, run, tiny_hybrid, tiny_model

PROMPT = prompt(100)


def outcomes(cache, ids=PROMPT, **options):
    run(cache, ids, 1, **options)
    tokens = [record.tokens for record in cache.last.records]
    return tokens[0] if len(ids) == 1 else tokens


def test_new_stored_and_evicted_tokens_and_the_stores_sum():
    longer = joined(PROMPT, prompt(50, seed=1))
    with running("", memory="256KiB", disk_size=None) as store:
        with PrefixCache(tiny_model(), store) as cache:
            assert outcomes(cache) == {"never_seen": 96, "tail": 4}
            assert cache.last.records[0].load_s == 0
            assert outcomes(cache) == {"memory": 99, "tail": 1}
            assert min(cache.last.records[0].lookup_s, cache.last.records[0].load_s) > 0
            push_out(store, 256 * KIB)
            assert outcomes(cache, longer) == {"evicted": 96, "never_seen": 48, "tail": 6}
        total = store.status()["requests"]
    assert total["requests"] == 3
    assert total["tokens"] == {"never_seen": 144, "memory": 99, "evicted": 96, "tail": 11}


def test_the_disk_and_its_damage(folder):
    with running(folder / "d", memory="256KiB") as store, PrefixCache(tiny_model(), store) as cache:
        outcomes(cache)
        push_out(store, 256 * KIB)
        assert outcomes(cache) == {"disk": 99, "tail": 1}
        assert outcomes(cache) == {"memory": 99, "tail": 1}
        push_out(store, 256 * KIB)
        damage(folder / "d")
        tokens = outcomes(cache)
        # The prefetch may find the damage before the lookup has asked for the last, partial row.
        assert tokens in ({"damaged": 99, "tail": 1}, {"damaged": 96, "tail": 4})


def test_a_load_that_comes_short_keeps_what_arrived(cache, monkeypatch):
    outcomes(cache)
    read = pieces.read

    def evict_one_and_read(store, prefix, covers):
        part = prefix.part
        store.delete(part.piece_keys(prefix.stretch.keys[2:3], prefix.group, part.shard))
        return read(store, prefix, covers)

    monkeypatch.setattr(pieces, "read", evict_one_and_read)
    assert outcomes(cache) == {"memory": 32, "evicted": 67, "tail": 1}


def test_a_batch_has_a_record_for_each_row(cache):
    outcomes(cache)
    ids, mask = left_pad([PROMPT, joined(PROMPT[:, :32], prompt(58, seed=1))])
    assert outcomes(cache, ids, attention_mask=mask) == [
        {"memory": 42, "unused": 57, "tail": 1},
        {"memory": 32, "never_seen": 48, "tail": 10},
    ]
    uncached = outcomes(cache, ids, attention_mask=mask, use_cache=False)
    assert uncached == [{"uncacheable": 100}, {"uncacheable": 90}]


def test_replayed_tokens_are_not_counted_as_loaded(store):
    with PrefixCache(tiny_hybrid("gemma2"), store) as cache:
        outcomes(cache, prompt(500))
        tokens = outcomes(cache, joined(prompt(500)[:, :128], prompt(20, seed=1)))
        replayed = cache.last.replayed_tokens
    assert replayed
    assert tokens == {"memory": 128 - replayed, "replayed": replayed, "never_seen": 16, "tail": 4}


def test_hand_offs_and_their_failures(cache, address):
    def failure(ticket, ids=PROMPT):
        tokens = outcomes(decode, ids, ticket=ticket)
        (reason,) = decode.last.records[0].failed_hand_offs
        assert tokens == {reason: 99, "tail": 1}
        return reason

    with PrefixCache(tiny_model(), address) as decode:
        assert outcomes(decode) == {"store_unreachable": 96, "tail": 4}
        ticket = cache.prefill(PROMPT).ticket
        assert failure(ticket, prompt(100, seed=1)) == "incompatible"
        assert outcomes(decode, ticket=ticket) == {"peer": 99, "tail": 1}
        assert failure(ticket) == "ticket_ended"
        assert failure("garbage") == "damaged"
        ticket = cache.prefill(PROMPT).ticket
        cache.close()
        assert failure(ticket) == "peer_unreachable"


def test_the_log_has_each_record_and_nothing_private(store, caplog):
    token = "a secret"
    caplog.set_level(logging.DEBUG, "kvferry")
    with (
        kvferry.Agent(token=token) as agent,
        PrefixCache(tiny_model(), store, salt="tenant-a", agent=agent) as cache,
    ):
        ticket = cache.prefill(PROMPT).ticket
        for each in ticket, ticket, ticket[:-2]:
            outcomes(cache, ticket=each)
    lines = [json.loads(each.message) for each in caplog.records if each.name == "kvferry.requests"]
    assert [line["prompt_tokens"] for line in lines] == [100] * 4
    for private in token, "tenant-a", ticket.split(".")[1], str(PROMPT[0, :3].tolist())[1:-1]:
        assert private not in caplog.text


@pytest.mark.parametrize("bypass", ["static cache", "embeddings", "hook"])
def test_a_bypassed_call_counts_its_prompt_tokens(cache, bypass):
    input_ids, attention_mask = left_pad([prompt(40), prompt(25)])
    options = {"attention_mask": attention_mask}
    if bypass == "static cache":
        options["cache_implementation"] = "static"
    elif bypass == "embeddings":
        options["inputs_embeds"] = cache.model.get_input_embeddings()(input_ids)
        input_ids = None
    else:
        cache.model.model.layers[0].register_forward_hook(lambda *_: None)
    run(cache, input_ids, **options)
    assert (cache.last.prompt_tokens, cache.last.reused_tokens) == (65, 0)
