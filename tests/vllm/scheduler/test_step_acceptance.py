"""A save commits only after vLLM has accepted the step that computed its KV."""

import time
from unittest.mock import patch

import pytest

from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.simulated import NO_LOOKUP

PROMPT = prompt_of(100)


def run_failing_step(engine):
    """Run a step that writes wrong KV, and whose output never reaches the scheduler."""
    layer = engine.workers[0].layers["model.layers.3.attn"]
    forward = layer.forward

    def write_wrong_kv(table, hashes, *arguments):
        forward(table, hashes + 1, *arguments)
        return True

    with patch.object(layer, "forward", write_wrong_kv):
        engine.core.model_executor.execute_model(engine.scheduler.schedule())
    time.sleep(0.1)  # a save that had started with the step would commit now


def preempt_running_requests(engine):
    """Recover as vLLM's fault tolerance does under the policy `recompute`."""
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    for request in engine.scheduler.requests.values():
        request.num_in_flight_tokens = request.num_stale_output_tokens = 0


@pytest.mark.parametrize("request_count", [1, 2])
def test_the_kv_of_a_failed_step_is_not_saved(start, store, request_count):
    engine = start()
    # The second request takes the first one's blocks from vLLM's cache, in the failing step.
    names = [engine.add([*PROMPT, 5 + index], 4, NO_LOOKUP) for index in range(request_count)]
    run_failing_step(engine)
    for name in names:
        engine.abort(name)
    engine.run_until(lambda: not engine.scheduler.has_requests())
    engine.settle()
    assert start().generate(PROMPT).loaded == 0
    assert engine.count_failed_saves() == {"step_rejected": request_count}


def test_a_step_that_is_recomputed_after_a_failure_is_saved(start, store):
    engine = start()
    name = engine.add(PROMPT, 4, NO_LOOKUP)
    run_failing_step(engine)
    preempt_running_requests(engine)
    engine.reply(name)
    engine.settle()
    assert start().generate(PROMPT).loaded == 96


def test_the_accepted_steps_before_a_failed_one_are_saved(start, store):
    engine = start(step_tokens=64)
    name = engine.add(PROMPT, 4, NO_LOOKUP)
    engine.step()
    run_failing_step(engine)
    engine.abort(name)
    engine.settle()
    assert start().generate(PROMPT).loaded == 64


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 40])
def test_a_request_with_nan_logits_is_not_saved(start, store, is_async, max_tokens):
    engine = start(is_async=is_async)
    name = engine.add(PROMPT, max_tokens)
    engine.nan_counts[name] = 512  # only in its first step
    other_prompt = prompt_of(100, seed=1)
    engine.generate(other_prompt)
    engine.reply(name)
    engine.settle()
    reader = start()
    assert (reader.generate(PROMPT).loaded, reader.generate(other_prompt).loaded) == (0, 96)
    assert set(engine.count_failed_saves()) == {"nan_logits"}
