"""A transfer is paused at each of its steps, while its request ends and the pool is reused."""

import itertools
import time

import numpy as np
import pytest

from kvferry.kv.spans import total_bytes
from kvferry.transfer import borrowing
from tests.support.agents import Gate
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import Plan

EIGHT_BLOCKS = Plan(blocks=9, max_tokens=128)
PROMPT, OTHER = prompt_of(100), prompt_of(120, seed=1)
each_step = pytest.mark.parametrize("when", ["before", "after"])


def pause(monkeypatch, when, step):
    """At the first copy of KV. The list of tilings is far smaller."""
    place = getattr(Gate(), when)
    return place(monkeypatch, borrowing, step, lambda *args: total_bytes(args[3].spans) > 1024)


@each_step
@pytest.mark.parametrize("ending", ["finish", "abort", "reset"])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_save_whose_blocks_are_reused_stores_nothing(
    start, store, monkeypatch, when, ending, prefix_caching
):
    engine, reader = start(EIGHT_BLOCKS, prefix_caching=prefix_caching), start()
    gate = pause(monkeypatch, when, "write")
    name = engine.add(PROMPT, 1 if ending == "finish" else 20)
    engine.run_until(gate.reached.is_set)
    if ending == "reset":  # which preempts it
        assert engine.core.reset_prefix_cache(reset_running_requests=True)
    if ending != "finish":
        engine.abort(name)
    engine.generate(OTHER)  # it needs every block, and does not wait for the save
    gate.open()
    engine.settle()
    assert (reader.generate(PROMPT).loaded, reader.generate(OTHER).loaded) == (0, 112)
    assert engine.used_blocks() == 0


def test_a_save_is_cancelled_before_a_runner_clears_its_blocks(start, store, monkeypatch):
    plan = Plan(("MAMBA2", "full"), blocks=12, max_tokens=128)
    engine, reader = start(plan), start(plan)
    gate = pause(monkeypatch, "before", "write")
    engine.generate(PROMPT, 1)
    engine.run_until(gate.reached.is_set)
    connector = engine.workers[0].connector
    hook = connector.handle_preemptions

    def late_hook(orders):  # the save goes on between the clearing and the hook
        if orders.cancelled:
            gate.open()
            time.sleep(0.2)
        hook(orders)

    connector.handle_preemptions = late_hook
    engine.generate(OTHER)
    engine.settle()
    assert reader.generate(PROMPT).loaded == 0


def test_blocks_without_a_hash_are_reused_last_while_they_are_saved(start, store, monkeypatch):
    engine = start(prefix_caching=False, blocks=40, max_tokens=256)
    gate = pause(monkeypatch, "before", "write")
    engine.generate(PROMPT, 1)
    assert engine.used_blocks() == 0
    engine.generate(OTHER)
    gate.open()
    engine.settle()
    assert engine.generate(PROMPT).loaded == 96


@each_step
@pytest.mark.parametrize("source", ["store", "hand-off"])
def test_an_aborted_load_keeps_its_blocks_until_it_has_stopped(
    start, store, monkeypatch, when, source
):
    prefill, decode = start(), start(EIGHT_BLOCKS)
    params = prefill.prefill(PROMPT)
    prefill.settle()
    gate = pause(monkeypatch, when, "read")
    name = decode.add(PROMPT, 2, params if source == "hand-off" else None)
    decode.run_until(gate.reached.is_set)
    decode.abort(name)
    other = decode.add(OTHER)
    for _ in range(20):
        decode.step()
    assert not decode.is_done(other)
    gate.open()
    decode.reply(other)
    decode.settle()
    assert decode.used_blocks() == 0
    assert not decode.scheduler.requests


@each_step
def test_a_lease_that_ends_under_a_pull_is_recomputed(start, monkeypatch, when):
    prefill, decode = start(EIGHT_BLOCKS, lease_s=0.2), start()
    monkeypatch.setattr("kvferry.transfer.peer.Peer.hold", lambda *args, **options: None)
    gate = getattr(Gate(), when)(monkeypatch, borrowing, "copy")
    name = decode.add(PROMPT, 2, prefill.prefill(PROMPT))
    decode.run_until(gate.reached.is_set)
    prefill.generate(OTHER)  # as soon as the lease has run out, into the same blocks
    gate.open()
    assert decode.reply(name).computed == len(PROMPT)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "layers", [("full",) * 2, ("window", "full"), ("MAMBA2", "full")], ids=lambda each: each[0]
)
def test_a_crowded_pool_with_aborts_and_preemptions_never_mixes_requests(
    start, store, layers, is_async
):
    plan = Plan(layers, blocks=28, max_tokens=160, step_tokens=48, is_async=is_async, tp=2)
    prefill, decode = start(plan), start(plan, tp=1)
    random, documents = np.random.default_rng(0), [prompt_of(70, seed) for seed in range(5)]
    prefilling, decoding, loaded, preemptions = {}, [], 0, 0
    for turn in itertools.count():
        if turn < 200 and random.random() < 0.2:
            prompt = documents[random.integers(5)] + prompt_of(random.integers(1, 30), turn)
            if random.random() < 0.5:
                prefilling[prefill.add(prompt, 1, {"do_remote_decode": True})] = prompt
            else:
                decoding.append(decode.add(prompt, 50))
        for engine, names in (prefill, list(prefilling)), (decode, decoding):
            if names and turn < 300 and random.random() < 0.04:
                engine.abort(names[random.integers(len(names))])
            engine.step()
        for name in list(filter(prefill.is_done, prefilling)):
            decoding.append(decode.add(prefilling.pop(name), 50, prefill.params(name)))
        loaded += bool(decode.scheduler.finished_recving_kv_req_ids)
        preemptions += any(each.num_preemptions for each in decode.scheduler.requests.values())
        if turn > 200 and not (prefill.scheduler.has_requests() or decode.scheduler.has_requests()):
            break
        assert turn < 10_000
    prefill.settle()
    decode.settle()
    assert preemptions
    assert loaded
    assert all(map(decode.is_done, decoding))
    assert prefill.used_blocks() == decode.used_blocks() == 0


def test_an_abort_during_a_step_saves_no_block_that_the_step_gave_away(start, store):
    plan = Plan(("window", "full"), block=8)
    writer, reader = start(plan), start(plan)
    for count in range(50, 58):
        prompt = prompt_of(10, seed=count)
        name = writer.add(prompt, 100)
        request = writer.scheduler.requests[name]
        writer.run_until(lambda: request.num_output_tokens == count)  # noqa: B023
        other = writer.add(prompt_of(7, seed=count + 100))
        writer.core.aborts_queue.put([name])  # as a stop string or a closed connection arrives
        writer.reply(other)
        writer.settle()
        assert reader.generate([*request.all_token_ids, 5, 6]).loaded >= 8


def test_a_preempted_request_that_is_aborted_saves_nothing(start, store):
    engine = start(Plan(("MAMBA2", "full"), is_async=True))
    name = engine.add(prompt_of(30), 20)
    engine.run_until(lambda: engine.connector._scheduler._tracked[name].states)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), time.monotonic())
    engine.abort(name)
    engine.settle()
    assert engine.used_blocks() == 0
