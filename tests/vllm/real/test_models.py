"""Real engines and kernels, judged by log-probabilities against an engine with no connector."""

import itertools
import time

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.waiting import at_most, eventually, resources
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

BLOCK = 32
# On a CPU, vLLM's Mamba 2 kernel fails on a step that runs past a block, connector or not.
FLAGS = {"mamba": {"max_num_batched_tokens": 64, "block_size": 64}}


@pytest.mark.parametrize("kind", ["llama", "gpt-oss", "gemma3", "mamba", "one-kv-head"])
def test_two_ranks_to_one_and_back(checkpoints, store, address, kind):
    model, flags = checkpoints(kind), FLAGS.get(kind, {})
    with (
        Engine(model, None, enable_prefix_caching=False) as plain,
        Engine(model, address, **flags) as one,
        Engine(model, address, tensor_parallel_size=2, **flags) as two,
    ):
        block = one.block_size()
        assert block == two.block_size()
        for seed, (sender, receiver) in enumerate([(two, one), (one, two)]):
            check_sharing(plain, sender, receiver, prompt_of(300, seed), block)
            for length in 256, 257, 300:
                check_hand_off(plain, sender, receiver, prompt_of(length, length + seed * 1000))


def test_the_control_with_zeroed_kv_fails(checkpoints, store, address):
    with Engine(checkpoints("llama"), address) as engine:
        check_control(engine)


def test_nan_logits_are_noticed_under_default_settings(checkpoints, store, address):
    with Engine(checkpoints("llama", nan_token=NAN_TOKEN), address) as engine:
        check_nan_is_not_saved(engine)


def test_a_repeated_request_with_mean_pooling_is_computed_whole(checkpoints, store, address):
    with Engine(checkpoints("llama"), address, pooling_type="MEAN") as engine:
        expected = engine.embed(prompt_of(300))
        engine.settle()
        assert np.array_equal(engine.embed(prompt_of(300)), expected)


def test_uneven_pipeline_stages_to_one_and_back(checkpoints, store, address):
    model, stages = checkpoints("gpt-oss"), {"VLLM_PP_LAYER_PARTITION": "1,3"}
    with (
        Engine(model, None) as plain,
        Engine(model, address) as one,
        Engine(model, address, environment=stages, pipeline_parallel_size=2) as two,
    ):
        two.rpc("execute_dummy_batch")  # the eager CPU runner makes a stage's inputs only there
        for seed, (sender, receiver) in enumerate([(two, one), (one, two)]):
            check_sharing(plain, sender, receiver, prompt_of(300, seed), BLOCK)
            check_hand_off(plain, sender, receiver, prompt_of(300, seed + 2))


def test_a_draft_models_layers_travel_too(checkpoints, store, address):
    model = checkpoints("llama")
    draft = {
        "method": "draft_model",
        "model": checkpoints("one-kv-head"),
        "num_speculative_tokens": 2,
    }
    with (
        Engine(model, None) as plain,
        Engine(model, address, speculative_config=dict(draft)) as writer,
        Engine(model, address, speculative_config=dict(draft)) as reader,
    ):
        check_sharing(plain, writer, reader, prompt_of(300), BLOCK)
        check_hand_off(plain, writer, reader, prompt_of(300, seed=1))
        token_bytes = 4 * (2 + 1) * 2 * 64 * 4
        assert f"Loaded 288 tokens, {288 * token_bytes} bytes" in reader.log()


def kill_during_handoff(prefill, decode, prompts):
    """Hand off prompts until `decode` dies in a load. A lease that expires first starts none."""
    decode.die_in_next_load()
    for prompt in itertools.islice(prompts, 20):
        params = prefill.generate(prompt, 1, PREFILL).params
        try:
            decode.generate(prompt, 1, params)
        except EOFError:
            return
    pytest.fail("No hand-off reached its load.")


def test_killed_engines_leave_nothing_behind_in_their_peer(checkpoints, address, folder):
    model = checkpoints("llama")
    # Only the survivor's leases have to expire, so no other hand-off races a short lease.
    restarting = {"lease_s": 600, "listen": f"unix://{folder}/engine.sock"}
    # No store runs. The survivor's pool of connections to one would grow when calls overlap,
    # and the other engine would die in a save that is still pending, instead of in its load.
    with Engine(model, address, {"lease_s": 2}) as survivor:
        fresh_prompts = (prompt_of(100, seed) for seed in itertools.count(10))
        baseline = None
        for seed in 0, 2, 4:
            given = prompt_of(100, seed)
            with Engine(model, address, restarting) as doomed:
                params = doomed.generate(given, 1, PREFILL).params
                assert survivor.generate(given, 1, params).cached == 99
                stale = doomed.generate([*given, 5] * 2, 1, PREFILL).params
                kill_during_handoff(survivor, doomed, fresh_prompts)
            assert survivor.generate([*given, 5] * 2, 1, stale).cached == 96  # its own hit
            eventually(lambda: not survivor.used_blocks())
            if baseline is None:
                time.sleep(2.5)  # idle threads exit
                baseline = resources(survivor.process.pid)
        eventually(lambda: at_most(baseline, survivor.process.pid))


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = '{"r": 8, "lora_alpha": 8, "target_modules": ["k_proj"], "peft_type": "LORA"}'
    (folder / "adapter_config.json").write_text(config)
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.k_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(128, 8) / 20}
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def test_adapters_embeddings_and_new_weights(checkpoints, store, address, folder):
    model, prompt = checkpoints("llama"), prompt_of(100)
    flags = {"enable_lora": True, "enable_prompt_embeds": True, "dtype": "bfloat16"}
    with Engine(model, address, **flags) as engine:

        def cached(*args, **options):
            reply = engine.generate(*args, **options)
            engine.settle()
            return reply.cached

        one, copy, two = (save_adapter(folder / f"{at}", seed) for at, seed in enumerate([0, 0, 1]))
        assert cached(prompt) == 0
        assert cached(prompt, lora=("one", 1, one)) == 0
        assert cached(prompt, lora=("copy", 2, copy)) == 96
        assert cached(prompt, lora=("two", 3, two)) == 0
        vectors = np.random.default_rng(0).normal(size=(100, 128))
        embedded = [
            torch.tensor(each, dtype=torch.bfloat16) for each in (vectors, vectors, -vectors)
        ]
        assert [cached(None, prompt_embeds=each) for each in embedded] == [0, 96, 0]
        assert cached(prompt) == 96
        engine.rpc("reload_weights", weights_path=checkpoints("llama", seed=1))
        assert engine.generate(prompt).loads == []
        assert "weights may have changed" in engine.log()
