"""The connector with its KV cache on a simulated GPU, whose work runs later than its hooks."""

import threading

import pytest
import torch

from kvferry.engines.vllm import KVFerryConnector
from kvferry.engines.vllm.weights import WeightWatch
from kvferry.memory import pages
from kvferry.transfer import borrowing
from tests.support.agents import Gate
from tests.support.gpus import only_simulated
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import Plan

PROMPT = prompt_of(100)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(pages, "as_buffer", only_simulated().alias)
    yield only_simulated()
    assert not only_simulated().faults


def is_copying(*arguments):
    return arguments[3].site is not None


@pytest.mark.parametrize("layers", [("full", "full"), ("window", "full"), ("MAMBA2", "full")])
@pytest.mark.parametrize("links", ["shm,cuda-ipc", "tcp"])
def test_hand_off_and_sharing(start, store, caplog, layers, links):
    prefill, decode = start(Plan(layers), tp=2, links=links), start(Plan(layers), links=links)
    assert decode.generate(PROMPT, 2, prefill.prefill(PROMPT)).loaded == 99
    assert f"from hand-off by {links.rpartition(',')[2]}" in caplog.text
    prefill.settle()
    assert start(Plan(layers), links=links).generate(PROMPT).loaded == 96


def test_no_hook_waits_for_the_gpu_and_no_copy_runs_ahead_of_it(start, store, gpu):
    prefill, decode = start(), start()
    with gpu.held():
        name = decode.add(PROMPT, 2, prefill.prefill(PROMPT))
        launches = gpu.copies
        for _ in range(100):
            decode.step(), prefill.step()
        assert (gpu.copies, decode.is_done(name)) == (launches, False)
    assert decode.reply(name).loaded == 99


def test_it_needs_no_hook_inside_a_cuda_graph():
    assert not KVFerryConnector.requires_piecewise_for_cudagraph({})


def test_a_write_to_the_weights_is_noticed_after_the_step(start, store, caplog):
    engine = start()
    engine.workers[0].model.weight.data += 1
    params = engine.prefill(PROMPT)
    engine.settle()
    assert start().generate(PROMPT, 2, params).loaded == 0
    assert "weights may have changed" in caplog.text


def test_sleep_waits_for_copies_and_waking_registers_again(start, store, monkeypatch):
    engine = start()
    gate = Gate().before(monkeypatch, borrowing, "write", is_copying)
    params = engine.prefill(PROMPT)
    engine.run_until(gate.reached.is_set)
    sleeping = threading.Thread(target=engine.workers[0].sleep, kwargs={"level": 1})
    sleeping.start()
    sleeping.join(0.1)
    assert sleeping.is_alive()
    gate.open()
    eventually(lambda: not sleeping.is_alive())
    assert start().generate(PROMPT, 2, params).loaded == 0
    engine.workers[0].wake_up(["weights"])
    other = prompt_of(100, seed=1)
    assert start().generate(other, 2, engine.prefill(other)).loaded == 0
    engine.workers[0].wake_up(["kv_cache"])
    other = prompt_of(100, seed=2)
    assert start().generate(other, 2, engine.prefill(other)).loaded == 99


def test_an_engine_that_sleeps_with_a_save_unheard_of_wakes_and_goes_on(start, store):
    engine = start()
    engine.generate(PROMPT)
    engine.core.sleep(1)
    engine.core.wake_up()
    other = prompt_of(100, seed=1)
    assert start().generate(other, 2, engine.prefill(other)).loaded == 99


def test_a_gpu_that_is_out_of_memory_costs_only_the_cache(start, store, monkeypatch, caplog):
    def fail(_):
        raise torch.OutOfMemoryError

    params = start().prefill(PROMPT)
    monkeypatch.setattr(WeightWatch, "check", fail)
    assert start().generate(PROMPT, 2, params).loaded == 0
    assert "OutOfMemoryError" in caplog.text
    caplog.clear()
