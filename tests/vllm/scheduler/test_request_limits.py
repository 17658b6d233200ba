"""An engine's role and a request's parameters limit what passes through the store."""

import pytest

from tests.vllm.support.checkpoints import prompt_of

PROMPT = prompt_of(100)


def start_with_role(start, role, **options):
    def set_role(config):
        config.kv_transfer_config.kv_role = role

    return start(configure=set_role, **options)


@pytest.mark.parametrize(
    ("role", "saved_tokens"), [("kv_consumer", 0), ("kv_producer", 96), ("kv_both", 96)]
)
def test_only_a_producer_saves_and_every_role_loads(start, store, role, saved_tokens):
    engine, other = start_with_role(start, role), start()
    engine.generate(PROMPT)
    engine.forget()
    assert other.generate(PROMPT).loaded == saved_tokens
    other.settle()
    assert engine.generate(PROMPT).loaded == 96


@pytest.mark.parametrize("role", ["kv_consumer", "kv_producer"])
def test_every_role_defers_the_reuse_of_blocks_that_a_step_still_writes(start, role):
    assert start_with_role(start, role, is_async=True).scheduler.defer_block_free


@pytest.mark.parametrize(
    ("params", "saved_tokens"),
    [
        ({"max_offload_tokens": 0}, 0),
        ({"max_offload_tokens": 50}, 48),
        ({"max_offload_tokens": 64.0}, 64),  # protobuf has only floats
        ({"max_offload_tokens": 10**6, "lmcache.skip_save": True}, 0),
        ({"max_offload_tokens": None, "lmcache.skip_save": False}, 96),
    ],
)
def test_a_request_limits_what_it_saves(start, store, params, saved_tokens):
    engine = start()
    engine.generate(PROMPT, 40, params)
    engine.settle()
    assert start().generate(PROMPT).loaded == saved_tokens


def test_a_request_limits_what_it_loads_beyond_vllms_own_hit(start, store):
    writer, reader = start(), start()
    writer.generate(PROMPT)
    writer.settle()
    assert reader.generate(PROMPT[:33], 1, {"max_load_tokens": 0}).loaded == 0
    assert reader.generate(PROMPT, 1, {"max_load_tokens": 40}).loaded == 32
    records = [record for stats in reader.stats for record in stats["records"]]
    assert records[-1]["tokens"] == {"engine": 32, "memory": 32, "tail": 8, "uncacheable": 28}


@pytest.mark.parametrize(
    "params", [{"max_offload_tokens": -1}, {"max_offload_tokens": [1]}, {"lmcache.skip_save": "x"}]
)
def test_an_invalid_limit_is_named_and_saves_nothing(start, store, caplog, params):
    engine = start()
    engine.generate(PROMPT, 2, params)
    engine.settle()
    assert start().generate(PROMPT).loaded == 0
    (name,) = params
    assert f"kv_transfer_params[{name!r}] must be" in caplog.text


def test_limits_follow_a_hand_off_to_the_decode_engine(start, store):
    prefill, decode = start(), start()
    params = {"do_remote_decode": True, "max_offload_tokens": 0, "max_load_tokens": 0}
    assert decode.generate(PROMPT, 40, prefill.generate(PROMPT, 1, params).params).loaded == 99
    prefill.settle(), decode.settle()
    assert start().generate(PROMPT).loaded == 0
