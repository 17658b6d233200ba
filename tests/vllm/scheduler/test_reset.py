"""An operator's reset removes the entries or reports failure. A pause leaves the store alone."""

import threading

import pytest

from kvferry.kv.spans import total_bytes
from kvferry.transfer import borrowing
from tests.support.agents import Gate
from tests.vllm.support.checkpoints import prompt_of

PROMPT = prompt_of(100)
EMBEDDED_STORE = {"store": None, "memory": "8MiB"}


def test_a_reset_clears_the_engines_own_store(start):
    engine = start(tp=2, **EMBEDDED_STORE)
    engine.generate(PROMPT)
    engine.forget()
    assert engine.generate(PROMPT).loaded == 96
    engine.settle()
    assert engine.core.reset_prefix_cache(reset_connector=True)
    assert engine.generate(PROMPT).computed == 100
    engine.forget()
    assert engine.generate(PROMPT).loaded == 96


def test_a_save_in_progress_does_not_outlive_a_reset(start, monkeypatch):
    engine = start(**EMBEDDED_STORE)
    gate = Gate().after(monkeypatch, borrowing, "write", lambda *a: total_bytes(a[3].spans) > 1024)
    engine.generate(PROMPT, 1)
    engine.run_until(gate.reached.is_set)
    opener = threading.Timer(0.2, gate.open)
    opener.start()
    assert engine.core.reset_prefix_cache(reset_connector=True)
    opener.join()
    engine.workers[0].connector._worker._cache._savers.close()  # it waits for the save's thread
    assert engine.generate(PROMPT, 1, {"max_offload_tokens": 0}).computed == 100


def test_a_reset_of_a_shared_store_reports_failure(start, store, caplog):
    engine = start()
    engine.generate(PROMPT)
    engine.settle()
    assert not engine.core.reset_prefix_cache(reset_connector=True)
    assert "kvferry clear" in caplog.text
    assert start().generate(PROMPT).loaded == 96


@pytest.mark.parametrize("settings", [{}, EMBEDDED_STORE])
def test_pausing_and_sleeping_leave_the_store_alone(start, store, settings):
    engine = start(**settings)
    engine.generate(PROMPT)
    engine.settle()
    engine.core.pause_scheduler()
    engine.core.resume_scheduler()
    assert engine.generate(PROMPT).loaded == 96
    engine.settle()
    engine.core.sleep(1)
    engine.core.wake_up()
    assert engine.generate(PROMPT).loaded == 96
