"""Trouble with the store, under default settings, costs a bounded time and never the output."""

import gc
import time

import psutil
import pytest

import kvferry
from kvferry.bench.serving import serve
from kvferry.cache import pieces
from kvferry.cache.lookups import DEADLINE_S
from kvferry.engines.vllm import KVFerryConnector
from kvferry.engines.vllm.tracking import Tracked
from kvferry.errors import SettingsError
from tests.support.waiting import at_most, eventually, freeze, resources
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import Engine, Plan
from tests.vllm.support.specs import RETRIES_LOADS

PROMPT = prompt_of(100)


def hits_again(engine, seed):
    prompt = prompt_of(100, seed)
    engine.generate(prompt)
    engine.forget()
    return engine.generate(prompt).loaded == 96


def longest_step(engine, name):
    longest = 0
    while not engine.is_done(name):
        began = time.monotonic()
        engine.step()
        longest = max(longest, time.monotonic() - began)
    return longest


def test_a_store_that_is_absent_then_killed_then_restarted(start, address, caplog):
    engine = start(tp=2)
    assert "Going on without the store" in caplog.text  # before any request
    assert not hits_again(engine, 0)
    for seed in 1, 2:
        with serve("--listen", address, "--memory", "8MiB") as store:
            assert hits_again(engine, seed)
            store.process.kill()
        assert not hits_again(engine, seed)
    assert caplog.text.count("Going on without the store") <= 3 * 2 * 3  # not once a request
    assert "is back" in caplog.text


def test_a_frozen_store_holds_up_no_step_and_few_requests(start, address):
    with serve("--listen", address, "--memory", "8MiB") as store:
        engine = start(timeout_s=2)
        assert hits_again(engine, 0)
        frozen, began = freeze(store.process), time.monotonic()
        steps = [longest_step(engine, engine.add(prompt_of(100, seed))) for seed in range(1, 6)]
        assert time.monotonic() - began < DEADLINE_S + 0.9
        assert max(steps) < 0.5
        assert engine.core.reset_prefix_cache()
        frozen.resume()
        seeds = iter(range(10, 10_000))
        eventually(lambda: hits_again(engine, next(seeds)))


def test_a_store_that_freezes_between_lookup_and_load(start, address, monkeypatch):
    with serve("--listen", address, "--memory", "8MiB") as store:
        engine, read = start(timeout_s=0.5), pieces.read
        engine.generate(PROMPT)
        engine.forget()
        monkeypatch.setattr(pieces, "read", lambda *args: (freeze(store.process), read(*args))[1])
        assert engine.generate(PROMPT).computed == 100
        psutil.Process(store.process.pid).resume()


def test_a_full_store_keeps_the_head_of_a_prompt(start, address):
    with serve("--listen", address, "--memory", "34KiB"):  # four rows, and the list of tilings
        engine = start()
        engine.generate(PROMPT)
        engine.forget()
        assert engine.generate(PROMPT).loaded == 64
        engine.settle()
    with serve("--listen", address, "--memory", "4KiB"):  # less than a row
        assert not hits_again(engine, 1)


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_load_that_fails_on_one_rank_gets_a_shorter_hit_or_none(
    start, store, monkeypatch, failures
):
    engine, read, calls = start(tp=2), pieces.read, []
    engine.generate(PROMPT)
    engine.forget()

    def read_or_lose(client, prefix, covers):
        calls.append(prefix.part.shard.first_head)
        is_lost = prefix.part.shard.first_head and calls.count(1) <= failures
        return read(client, prefix, covers) & (not is_lost)

    monkeypatch.setattr(pieces, "read", read_or_lose)
    assert engine.generate(PROMPT).computed == (20 if failures == 1 and RETRIES_LOADS else 100)
    assert calls.count(1) == 1 + RETRIES_LOADS


def test_an_entry_evicted_after_its_lookup_is_recomputed(start, store, monkeypatch):
    engine, read = start(), pieces.read
    engine.generate(PROMPT)
    engine.forget()
    monkeypatch.setattr(pieces, "read", lambda *args: (store.clear(), read(*args))[1])
    assert engine.generate(PROMPT).computed == 100


def test_a_prefix_that_vllm_holds_is_put_back_in_a_store_that_lost_it(start, store):
    engine, other = start(), start()
    engine.generate(PROMPT)
    engine.settle()
    store.clear()
    engine.generate(PROMPT)
    engine.settle()
    assert other.generate(PROMPT).loaded == 96


def test_a_request_for_prompt_logprobs_loads_nothing(start, store):
    engine = start()
    engine.generate(PROMPT)
    engine.forget()
    assert engine.generate(PROMPT, sampling={"prompt_logprobs": 1}).computed == 100


def test_with_no_store_running_the_ranks_share_an_embedded_one(checkpoint):
    kvferry.connect().close()  # so that what stays open for good is in the baseline
    baseline = resources()
    engine = Engine(checkpoint, Plan(tp=2), memory="8MiB")
    assert hits_again(engine, 0)
    engine.close()
    del engine
    gc.collect()
    eventually(lambda: at_most(baseline))


def test_a_misspelt_setting_stops_the_start_and_names_the_right_one(start):
    with pytest.raises(SettingsError, match="Did you mean 'store'"):
        start(stroe="unix:///x")
    with pytest.raises(SettingsError, match="Did you mean 'store'"):  # on a GPU, this comes first
        KVFerryConnector.requires_piecewise_for_cudagraph({"stroe": "unix:///x"})


def test_a_fault_in_the_connectors_own_code_costs_only_the_hit(start, store, monkeypatch, caplog):
    engine = start()
    engine.generate(PROMPT)
    engine.forget()
    monkeypatch.setattr(Tracked, "chain", lambda self: 1 / 0)
    assert engine.generate(PROMPT).computed == 100
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()
