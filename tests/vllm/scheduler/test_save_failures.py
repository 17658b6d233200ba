"""A failed save is counted, logged, and tried again when its request finishes."""

import pytest

from kvferry.bench.serving import serve
from kvferry.cache import pieces
from kvferry.engines.vllm import save_queue
from kvferry.errors import PeerError
from tests.support.agents import Gate
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import NO_LOOKUP

PROMPT = prompt_of(100)


def raise_peer_error(*_):
    raise PeerError("The store is down.")


@pytest.mark.parametrize("layers", [("full",), ("window", "full"), ("MAMBA2", "full")])
def test_a_failed_save_is_retried_when_its_request_finishes(
    start, store, monkeypatch, caplog, layers
):
    engine = start(layers=layers)
    name = engine.add(PROMPT, 10)  # it completes no further row
    with monkeypatch.context() as patches:
        patches.setattr(pieces, "write", raise_peer_error)
        engine.run_until(lambda: engine.scheduler.requests[name].num_output_tokens)
        engine.wait_for_saves()
    assert engine.count_failed_saves() == {"store_unreachable": 1}
    assert "A save failed (store_unreachable)" in caplog.text
    engine.reply(name)
    engine.settle()
    assert start(layers=layers).generate(PROMPT).loaded == 96
    assert engine.used_blocks() == 0


@pytest.mark.parametrize(("failure_count", "saved_tokens"), [(1, 96), (2, 0)])
def test_a_save_that_fails_after_its_request_finished_is_retried_once(
    start, store, monkeypatch, failure_count, saved_tokens
):
    engine, writers = start(), [raise_peer_error] * failure_count
    write = pieces.write
    monkeypatch.setattr(pieces, "write", lambda *args: (writers.pop() if writers else write)(*args))
    engine.generate(PROMPT, 1)
    engine.settle()
    assert engine.count_failed_saves() == {"store_unreachable": failure_count}
    assert start().generate(PROMPT).loaded == saved_tokens


def test_a_failed_save_does_not_keep_a_paused_engine_stepping(start, store, monkeypatch):
    monkeypatch.setattr(pieces, "write", raise_peer_error)
    engine = start(prefix_caching=False)  # so that the save holds its blocks
    engine.add(PROMPT, 10, NO_LOOKUP)
    engine.step()
    engine.wait_for_saves()
    assert engine.count_failed_saves() == {"store_unreachable": 1}
    assert not engine.connector.has_pending_push_work()


def test_a_save_that_fails_after_it_was_cancelled_is_not_retried(start, store, monkeypatch):
    engine, gate = start(), Gate()
    with monkeypatch.context() as patches:
        patches.setattr(pieces, "write", raise_peer_error)
        gate.before(patches, pieces, "write")
        name = engine.add(PROMPT, 10, NO_LOOKUP)
        engine.step()
        engine.step()
        gate.await_arrival()
        engine.scheduler_side._saves.cancel_all_saves()  # before the ranks hear of it
        gate.open()
        engine.wait_for_saves()
    assert engine.scheduler_side._saves.blocks.saves() == []
    engine.reply(name)
    engine.settle()
    assert start().generate(PROMPT).loaded == 96  # by a new save, of the request's own blocks


def test_a_save_that_a_full_store_refuses_is_counted(start, address, caplog):
    with serve("--listen", address, "--memory", "34KiB"):  # four of its six rows
        engine = start()
        engine.generate(PROMPT, 1)
        engine.settle()
    assert engine.count_failed_saves() == {"refused": 1}
    assert "A save failed (refused)" in caplog.text


def test_a_save_that_finds_the_queue_full_is_retried(start, store, monkeypatch):
    engine = start()
    name = engine.add(PROMPT, 10, NO_LOOKUP)
    with monkeypatch.context() as patches:
        patches.setattr(save_queue, "MAX_PENDING_SAVES", 0)
        engine.step()
    engine.reply(name)
    engine.settle()
    assert engine.count_failed_saves() == {"queue_full": 1}
    assert start().generate(PROMPT).loaded == 96
