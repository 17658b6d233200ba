"""Different ranks, blocks and backends on the two sides, checked by a model that shares no code."""

import dataclasses

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from kvferry.engines.vllm import modules
from kvferry.errors import UnsupportedModelError
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.pages import Attention
from tests.vllm.support.simulated import Engine, Plan

PROMPT = prompt_of(203)


def check_both_ways(writer, reader, prompt=PROMPT):
    """Through a hand-off, and then through the store."""
    assert reader.generate(prompt, 3, writer.prefill(prompt)).loaded == len(prompt) - 1
    prompt = prompt[::-1]
    writer.generate(prompt)
    writer.settle()
    assert reader.generate(prompt).loaded == 192


sides = st.fixed_dictionaries(
    {
        "tp": st.sampled_from([1, 2, 4, 8]),
        "cuts": st.sampled_from([(), (1,), (4,), (2, 3)]),
        "block": st.sampled_from([16, 32, 64]),
        "layout": st.sampled_from(["LBHNC", "LBNHC", "BLHNC", "BLNHC"]),
        "backend": st.sampled_from(["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"]),
    }
)
models = st.sampled_from([("full",) * 5, ("window", "full") * 2 + ("window",), ("latent",) * 5])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(models, st.sampled_from([1, 2, 8]), sides, sides)
def test_any_ranks_and_blocks_to_any_others(checkpoint, store, layers, heads, ours, theirs):
    store.clear()
    plans = [Plan(layers, heads, blocks=80, max_tokens=256, **side) for side in (ours, theirs)]
    writer, reader = (Engine(checkpoint, plan, store=store.address) for plan in plans)
    try:
        check_both_ways(writer, reader)
    finally:
        writer.close()
        reader.close()


@pytest.mark.parametrize(("ours", "theirs"), [(1, 4), (4, 2), (2, 1)])
@pytest.mark.parametrize(
    "plan",
    [
        Plan(backend="CPU_ATTN"),
        Plan(backend="ROCM_ATTN", heads=8),
        Plan(block=64, kernel_block=16),
        Plan(("full", "draft")),
        Plan(("MAMBA2", "full")),
        Plan(("MAMBA2", "full"), state_groups=4),
        Plan(("GDN_ATTN", "full"), state_groups=4),
        *[Plan(("MAMBA1", "full"))] * ("MAMBA1" in MambaAttentionBackendEnum.__members__),
        Plan(("SHORT_CONV", "full")),
    ],
    ids=lambda plan: f"{plan.backend}-{plan.layers[0]}-{plan.layers[-1]}-{plan.state_groups}",
)
def test_each_kind_of_page_is_resharded(start, store, plan, ours, theirs):
    check_both_ways(start(plan, tp=ours), start(plan, tp=theirs))


def test_a_state_with_its_channels_first_is_resharded(start, store, monkeypatch):
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")
    plan = Plan(("MAMBA2", "full", "MAMBA2", "full"))
    check_both_ways(start(plan, tp=2, cuts=(2,)), start(plan))


def test_a_state_moves_between_block_sizes(start, store):
    plan = Plan(("MAMBA2", "full"))
    check_both_ways(start(plan, block=32), start(plan, block=16, tp=2))


def test_pages_that_cannot_be_cut_move_between_equal_ranks(start, store):
    plan = Plan(backend="FLASHINFER", is_nvfp4=True, tp=2)
    check_both_ways(start(plan), start(plan, cuts=(3,)))


@pytest.mark.parametrize("plan", [Plan(("latent",) * 4), Plan(heads=1)], ids=["MLA", "one head"])
def test_replicated_kv_is_stored_once_and_sent_once_to_each_rank(start, store, plan, caplog):
    prefill, decode = start(plan, tp=4), start(plan, tp=2)
    decode.generate(PROMPT, 2, prefill.prefill(PROMPT))
    prefill.settle()
    decode.settle()
    token_bytes = 4 * 16 * 4
    assert caplog.text.count(f"Loaded 202 tokens, {202 * token_bytes} bytes, from hand-off") == 2
    used = store.status()["tiers"]["memory"]["used_bytes"]
    assert 192 * token_bytes <= used < 192 * token_bytes + 1024


def test_a_conversation_continues_across_engines_of_three_shapes(start, store):
    """Each stores only the rows that it added, so the last reader gathers from both forms."""
    first, second, third = start(tp=2, cuts=(1,)), start(tp=1), start(tp=4, cuts=(3,))
    text = prompt_of(100)
    for engine, loaded in (first, 0), (second, 128), (third, 176):
        reply = engine.generate(text, 40)
        engine.settle()
        assert reply.loaded == loaded
        text += reply.tokens + [5] * 3
    used = store.status()["tiers"]["memory"]["used_bytes"]
    assert used < 224 * 4 * 2 * 16 * 4 + 2048


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        (Plan(backend="CPU_ATTN"), Plan(), "as CPU_ATTN"),
        (Plan(backend="CPU_ATTN", block=32), Plan(backend="CPU_ATTN", block=64), "float32[64, 16]"),
        (Plan(kv_dtype="fp8"), Plan(), "fp8"),
        *[
            (plan, dataclasses.replace(plan, tp=2), "whole pages of FLASHINFER nvfp4")
            for plan in [Plan(backend="FLASHINFER", is_nvfp4=True)]
        ],
    ],
)
def test_an_incompatible_pair_is_named_and_recomputes(start, store, caplog, ours, theirs, named):
    prefill, decode = start(ours), start(theirs)
    params = prefill.prefill(PROMPT)
    prefill.settle()
    assert decode.generate(PROMPT, 2, params).loaded == 0
    ours = [each for each in caplog.records if each.name.startswith("kvferry")]
    in_prefill, hand_off, sharing = (each.message for each in ours if each.levelname == "WARNING")
    assert "share nothing" in in_prefill
    assert "without a hand-off" in hand_off
    assert named in hand_off
    assert named in sharing
    prefill.run_until(lambda: not prefill.used_blocks())


def test_a_window_too_short_for_larger_blocks_is_not_loaded_in_part(start, caplog):
    plan = Plan(("window", "full"))
    prefill, decode = start(plan, step_tokens=16), start(plan, block=64)
    assert decode.generate(PROMPT, 2, prefill.prefill(PROMPT)).loaded == 0
    assert "same block size" in caplog.text


def test_what_cannot_be_described_is_refused_at_the_start(start):
    with pytest.raises(UnsupportedModelError, match="attention backend NEW_ATTN"):
        start(backend="NEW_ATTN")
    with pytest.raises(UnsupportedModelError, match="of the kind SinkFullAttention"):
        start(layers=("sink",))

    def split_context(config):
        config.parallel_config.prefill_context_parallel_size = 2

    with pytest.raises(UnsupportedModelError, match="context parallelism"):
        start(configure=split_context)


def test_a_prompt_that_attends_both_ways_is_not_shared(start, store, monkeypatch, caplog):
    monkeypatch.setattr(modules, "PrefillPrefixLMAttention", Attention)
    assert start().prefill(PROMPT) is None
    assert start().generate(PROMPT).loaded == 0
    assert "depends on the whole prompt" in caplog.text
