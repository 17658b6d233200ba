"""Tickets and leases: whatever becomes of a request, its prefill blocks come back."""

import json
import time

import msgspec
import pytest

from kvferry.cache.manifest import _derived, read_manifest
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.specs import RETRIES_LOADS

PROMPT, TICKET = prompt_of(100), "kvferry_ticket"


def drains(engine, timeout_s=5):
    """As a server's loop would run it, with no request coming."""
    engine.run_until(lambda: not engine.scheduler.has_requests(), timeout_s)
    return engine.used_blocks() == 0


def test_the_reply_is_json_in_the_routers_convention(start):
    params = json.loads(json.dumps(start().prefill(PROMPT)))
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    assert start().generate(PROMPT, 2, params).loaded == 99


@pytest.mark.parametrize("link", ["shm", "cma", "tcp"])
def test_only_what_decode_lacks_is_moved(start, caplog, link):
    prefill, decode = start(links=link), start(links=link)
    decode.generate(PROMPT[:70])
    assert decode.generate(PROMPT, 2, prefill.prefill(PROMPT)).loaded == 35
    assert f"Loaded 35 tokens, {35 * 4 * 2 * 16 * 4} bytes, from hand-off by {link}" in caplog.text
    assert drains(prefill)


def test_a_prefill_engine_reuses_what_the_decode_engine_generated(start, store):
    prefill, decode = start(tp=2), start()
    text = PROMPT + decode.generate(PROMPT, 60, prefill.prefill(PROMPT)).tokens + [5, 6]
    decode.settle()
    reply = prefill.generate(text, 1, {"do_remote_decode": True})
    assert (reply.loaded, reply.computed) == (144 - 96, 162 - 144)
    assert decode.generate(text, 2, reply.params).computed == 1


def test_an_abandoned_ticket_frees_its_blocks_on_an_idle_engine(start):
    prefill = start(lease_s=0.3, tp=2, cuts=(1,))
    prefill.prefill(PROMPT)
    assert prefill.used_blocks() == 7
    assert drains(prefill)


@pytest.mark.parametrize("ending", ["rejected", "aborted", "local hit", "wants prompt logprobs"])
def test_a_ticket_that_is_not_loaded_is_released_at_once(start, ending):
    prefill, decode = start(tp=2), start()
    prompt = PROMPT[:97]
    params = prefill.prefill(prompt)
    if ending == "rejected":  # as vLLM's server passes it on
        decode.add([0], 1, params, abort_immediately=True)
    elif ending == "aborted":
        decode.abort(decode.add(prompt, 2, params))
    elif ending == "local hit":
        decode.generate(prompt)
        assert decode.generate(prompt, 2, params).loaded == 0
    else:
        decode.generate(prompt, 2, params, sampling={"prompt_logprobs": 1})
    assert drains(prefill)


def test_a_request_that_queues_keeps_its_lease(start):
    prefill, decode = start(lease_s=0.4), start()
    name = decode.add(PROMPT, 2, prefill.prefill(PROMPT))
    until = time.monotonic() + 1.2
    prefill.run_until(lambda: time.monotonic() > until)
    assert decode.reply(name).loaded == 99


def test_a_paused_decode_engine_does_not_keep_a_lease_for_ever(start):
    prefill, decode = start(lease_s=0.2), start()
    name = decode.add(PROMPT, 2, prefill.prefill(PROMPT))
    assert drains(prefill)
    assert decode.reply(name).computed == 100


def test_a_prefill_that_is_aborted_in_its_last_step_lends_nothing(start):
    prefill = start(is_async=True)
    name = prefill.add(PROMPT, 1, {"do_remote_decode": True})
    prefill.step()
    assert not prefill.is_done(name)
    prefill.abort(name)
    assert drains(prefill)


def test_the_samples_of_one_prompt_share_a_ticket(start, caplog):
    prefill, decode = start(), start()
    params = prefill.prefill(PROMPT)
    names = [decode.add(PROMPT, 2, dict(params)) for _ in range(3)]
    decode.abort(names[0])
    assert [decode.reply(name).computed for name in names[1:]] == [1, 4]
    assert caplog.text.count("from hand-off") == 1
    assert "without a hand-off" not in caplog.text
    assert drains(prefill)


@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("returned_index", [0, 2])
def test_a_prefill_with_several_samples_holds_no_blocks(start, is_sequential, returned_index):
    prefill, decode = start(), start()
    names = [f"{index}_parent" for index in range(3)]  # as vLLM names the samples of `n=3`
    for name in names:
        prefill.add(PROMPT, 1, {"do_remote_decode": True}, name=name)
        if is_sequential:
            prefill.reply(name)
    params = [prefill.reply(name).params for name in names][returned_index]
    assert decode.generate(PROMPT, 2, params).loaded == 99
    assert drains(prefill)


def test_two_requests_with_one_prompt_get_a_ticket_each(start):
    prefill = start()
    names = [prefill.add(PROMPT, 1, {"do_remote_decode": True}) for _ in range(2)]
    for params in [prefill.reply(name).params for name in names]:
        assert start().generate(PROMPT, 2, params).loaded == 99
        prefill.settle()


def test_an_engine_takes_its_own_ticket(start):
    engine = start()
    assert engine.generate(PROMPT, 2, engine.prefill(PROMPT)).computed == 1
    assert drains(engine)


def test_a_used_ticket_is_a_miss(start, caplog):
    prefill = start()
    params = prefill.prefill(PROMPT)
    start().generate(PROMPT, 2, params)
    assert drains(prefill)
    assert start().generate(PROMPT, 2, params).computed == 100
    assert "was released" in caplog.text


def test_a_dead_prefill_engine_means_the_store_or_recomputing(start, store, caplog):
    prefill, other = start(), prompt_of(100, seed=1)
    tickets = prefill.prefill(PROMPT), prefill.prefill(other)
    prefill.settle()
    prefill.close()
    decode = start()
    assert decode.generate(PROMPT, 2, tickets[0]).loaded == 96 * RETRIES_LOADS
    decode.settle()
    store.clear()
    assert start().generate(other, 2, tickets[1]).loaded == 0
    errors = [each.message for each in caplog.records if each.levelname == "ERROR"]
    assert "KVFERRY_TOKEN" in errors[0]


@pytest.mark.parametrize("change", [{"prompt": prompt_of(100, 1)}, {"cache_salt": "other"}])
def test_a_ticket_loads_only_into_its_own_request(start, caplog, change):
    params = start().prefill(PROMPT)
    assert start().generate(params=params, **{"prompt": PROMPT} | change).computed == 100
    assert "another prompt" in caplog.text


def test_a_forged_claim_to_another_prompt_is_refused_by_the_owner(start, caplog):
    """Without a token anyone can write a manifest, but the offer itself names its prompt."""
    prefill, other = start(), prompt_of(100, seed=1)
    first, second = (read_manifest(prefill.prefill(each)[TICKET], ()) for each in (PROMPT, other))
    decode = start()
    name = decode.add(other)
    key = decode.connector._scheduler._tracked[name].chain().key(99)
    decode.abort(name)
    forged = msgspec.structs.replace(first, prompt=_derived(first.secret, key))
    assert second.is_for(key)
    assert decode.generate(other, 2, {TICKET: forged.write(())}).computed == 100
    assert "another subject" in caplog.text


def test_damaged_parameters_are_a_miss(start):
    prefill, decode = start(), start()
    ticket = prefill.prefill(PROMPT)[TICKET]
    manifest = read_manifest(ticket, ())
    (source,), (endpoint,) = manifest.sources, manifest.endpoints
    replace = msgspec.structs.replace
    altered = [
        replace(manifest, secret=bytes(16), **changes).write(())
        for changes in [
            {"tokens": 1 << 40},
            {"sources": ()},
            {"layer_lists": ((),)},
            {"sources": (replace(source, heads=1),)},
            {"sources": (replace(source, first_head=1 << 48),)},
            {"endpoints": (replace(endpoint, addresses=("nowhere",)),)},
        ]
    ]
    bad = [7, [], {}, "", "kvh1.", ticket[:-9], ticket + "x" * 300_000, "\N{SNOWMAN}", *altered]
    for params in [{TICKET: each, "do_remote_prefill": True} for each in bad] + ["x", [1], 7]:
        assert decode.generate(PROMPT, 2, params).computed == 100
        decode.forget()


def test_with_a_token_tickets_are_signed_and_ranks_listen_for_other_hosts(start, caplog):
    prefill = start(token="secret", tp=2)
    params = prefill.prefill(PROMPT)
    assert start(token="another").generate(PROMPT, 2, params).computed == 100
    assert "signed with another token" in caplog.text
    assert start(token="secret", links="tcp").generate(PROMPT, 2, params).loaded == 99
    endpoints = read_manifest(params[TICKET], ("secret",)).endpoints
    assert all(each.addresses[-1].startswith("tcp://127.0.0.1:") for each in endpoints)
    eventually(lambda: drains(prefill))


def test_a_prefill_that_generates_more_is_served_but_not_handed_off(start, caplog):
    reply = start().generate(PROMPT, 5, {"do_remote_decode": True})
    assert (len(reply.tokens), reply.params) == (5, None)
    assert "max_tokens=1" in caplog.text
