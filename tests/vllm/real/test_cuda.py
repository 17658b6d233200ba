"""Real engines on a GPU, with whole steps captured as CUDA graphs. It needs vLLM for CUDA."""

import pytest

from tests.support.gpus import needs_cuda
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.checks import (
    NAN_TOKEN,
    PREFILL,
    check_control,
    check_hand_off,
    check_nan_is_not_saved,
    check_sharing,
)
from tests.vllm.support.engines import Engine

pytestmark = needs_cuda

GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "prefill_cudagraph_capture_token_sizes": [1, 32]}
FLAGS = {"enforce_eager": False, "attention_backend": "TRITON_ATTN", "gpu_memory_utilization": 0.02}
# TF32 would move log-probabilities by more than the tolerance, with no connector at all.
EXACT = {"TRITON_F32_DEFAULT": "ieee"}


def on_gpu(model, store, **flags):
    return Engine(model, store, environment=EXACT, compilation_config=GRAPHS, **FLAGS | flags)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "mamba"])
def test_sharing_and_hand_off(checkpoints, store, address, kind):
    model = checkpoints(kind)
    with (
        on_gpu(model, None, enable_prefix_caching=False) as plain,
        on_gpu(model, address) as sender,
        on_gpu(model, address) as receiver,
    ):
        assert receiver.captured_graphs()
        check_sharing(plain, sender, receiver, prompt_of(300), sender.block_size())
        for length in 256, 257, 300:
            check_hand_off(plain, sender, receiver, prompt_of(length, length))
        assert "from hand-off by cuda-ipc" in receiver.log()


def test_the_control_with_zeroed_kv_fails(checkpoints, store, address):
    with on_gpu(checkpoints("llama"), address) as engine:
        check_control(engine)


def test_nan_logits_are_noticed_under_default_settings(checkpoints, store, address):
    with on_gpu(checkpoints("llama", nan_token=NAN_TOKEN), address) as engine:
        check_nan_is_not_saved(engine)


def test_an_engine_outlives_the_peer_and_the_store_that_it_has_mapped(checkpoints, store, address):
    model, prompt = checkpoints("llama"), prompt_of(300, seed=1)
    with on_gpu(model, None) as plain, on_gpu(model, address) as decode:
        with on_gpu(model, "") as prefill:
            check_hand_off(plain, prefill, decode, prompt_of(300))
            decode.settle()
            params = prefill.generate(prompt, 1, PREFILL).params
        store.process.kill()
        reply = decode.generate(prompt, 8, params)
        assert reply.cached == 0
        assert reply.agrees_with(plain.generate(prompt, 8))


def test_an_engine_that_has_slept_saves_loads_and_lends(checkpoints, store, address):
    model = checkpoints("llama")
    with (
        on_gpu(model, None, enable_prefix_caching=False) as plain,
        on_gpu(model, address, enable_sleep_mode=True) as sleeper,
        on_gpu(model, address) as other,
    ):
        for seed in 0, 10:
            sleeper.generate(prompt_of(500, seed + 1), 1)  # its save may still be running
            sleeper.sleep_and_wake()
            check_sharing(plain, sleeper, other, prompt_of(300, seed + 2), 32)
            check_sharing(plain, other, sleeper, prompt_of(300, seed + 3), 32)
            check_hand_off(plain, sleeper, other, prompt_of(300, seed + 4))
