"""Reuse is judged by logits against the same model with no cache."""

import logging

import pytest
import torch

from kvferry.bench.serving import serve
from kvferry.engines.transformers import PrefixCache, tensors
from kvferry.errors import LayoutError
from kvferry.memory.rows import Rows
from tests.support.models import (
    TOLERANCE,
    joined,
    left_pad,
    logit_gap,
    prompt,
    reused_exactly,
    run,
    tiny_model,
)
from tests.support.waiting import eventually, freeze


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 31, 32, 33, 70])
def test_every_length_around_a_block_edge(cache, length):
    seen = prompt(length)
    assert reused_exactly(cache, seen, new_tokens=1) == 0
    assert reused_exactly(cache, seen, new_tokens=1) == length - 1
    assert reused_exactly(cache, joined(seen, prompt(20, seed=1))) == length


@pytest.mark.parametrize(("length", "named"), [(64, [5]), (70, [5, 1])])
def test_a_turn_names_each_block_once_and_serves_its_prompt_again(
    cache, monkeypatch, length, named
):
    put, puts = cache.store.put, []

    def note_put(keys, rows, **options):
        puts.append((keys, options["after"]))
        return put(keys, rows, **options)

    monkeypatch.setattr(cache.store, "put", note_put)
    run(cache, prompt(length))
    assert [len(keys) for keys, _ in puts] == named
    assert [after for _, after in puts] == [None, puts[0][0][3]][: len(named)]
    assert reused_exactly(cache, prompt(length)) == length - 1


def test_a_cache_made_while_caching_is_off_starts_late_and_whole(store, monkeypatch):
    model, landings = tiny_model(), []
    monkeypatch.setattr(tensors, "Landing", landings.append)
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        cache = PrefixCache(model, store)
    assert not landings
    ids, mask = left_pad([prompt(40), prompt(33, seed=1)])
    run(cache, ids, attention_mask=mask)
    assert len(landings) == 1
    assert reused_exactly(cache, prompt(33, seed=1)) == 32


def test_the_control_with_zeroed_kv_fails(cache, monkeypatch):
    put = cache.store.put

    def put_zeros(keys, rows: Rows, **options):
        return put(keys, [bytes(size) for size in rows.sizes.tolist()])

    monkeypatch.setattr(cache.store, "put", put_zeros)
    run(cache, prompt(40))
    assert logit_gap(run(cache, prompt(40)), run(cache.model, prompt(40))) > 100 * TOLERANCE


@pytest.mark.parametrize("lost", range(4))
def test_a_lost_block_gives_a_shorter_hit(cache, monkeypatch, lost):
    run(cache, prompt(56), new_tokens=1)
    get = cache.store.get

    def evicted_after_the_lookup(keys, **options):
        cache.store.delete([keys[lost]])
        return get(keys, **options)

    monkeypatch.setattr(cache.store, "get", evicted_after_the_lookup)
    assert reused_exactly(cache, prompt(56)) == 16 * lost


MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
MLA |= {"v_head_dim": 12, "num_key_value_heads": 4, "first_k_dense_replace": 3}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64}),
        ("bloom", {}),
        ("qwen3", {"head_dim": 32}),
        ("mixtral", {"num_local_experts": 4}),
        ("deepseek_v3", MLA),
    ],
)
def test_other_architectures(store, kind, config):
    cache = PrefixCache(tiny_model(kind, **config), store)
    assert reused_exactly(cache, prompt(40)) == 0
    assert reused_exactly(cache, joined(prompt(40)[:, :35], prompt(9, seed=1))) == 32
    ids, mask = left_pad([prompt(40), prompt(40)[:, :36]])
    for _ in range(2):
        reused_exactly(cache, ids, attention_mask=mask)
    assert reused_exactly(cache, prompt(40)[:, :36]) >= 32


def test_bfloat16_comes_back_bit_for_bit(store):
    cache = PrefixCache(tiny_model().to(torch.bfloat16), store)
    saved = run(cache, prompt(40), new_tokens=1).cache
    loaded = cache.load(joined(prompt(40), prompt(1)))
    for before, after in zip(saved.layers, loaded.layers, strict=True):
        assert torch.equal(before.keys, after.keys)
        assert torch.equal(before.values, after.values)


def test_a_chat_reuses_its_replies(cache):
    history = prompt(21)
    for turn in range(3):
        answered = cache.generate(history, max_new_tokens=13)
        assert torch.equal(answered, cache.model.generate(history, max_new_tokens=13))
        history = joined(answered, prompt(7, seed=turn))
        assert cache.load(history).get_seq_length() == answered.shape[1] - 1
    assert reused_exactly(cache, history) == answered.shape[1] - 1


@pytest.mark.parametrize("passes_mask", [True, False])
def test_padded_rows_share_with_unpadded_ones(cache, passes_mask):
    system = prompt(32)
    prompts = [joined(system, prompt(length, seed=length)) for length in (3, 20, 11)]
    ids, mask = left_pad(prompts)
    options = {"attention_mask": mask} if passes_mask else {}
    run(cache, system, new_tokens=1)
    assert reused_exactly(cache, ids, **options) == 32 + 15 + 23
    for alone in prompts:
        answered = cache.model.generate(alone, max_new_tokens=4)
        assert reused_exactly(cache, answered) == alone.shape[1] + 3
    assert reused_exactly(cache, ids, **options) >= 32 * 3


def test_stale_memory_under_the_padding_does_no_harm(cache):
    run(cache, prompt(60))
    past = cache.load(prompt(60))
    for layer in past.layers:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    del past, layer
    ids, mask = left_pad([prompt(60)[:, :5], prompt(60)[:, :30]])
    assert reused_exactly(cache, ids, attention_mask=mask) == 16


def test_caching_stops_at_a_hole_in_the_mask(cache):
    mask = torch.ones(1, 50, dtype=torch.long)
    mask[0, 20] = 0
    assert [reused_exactly(cache, prompt(50), attention_mask=mask) for _ in range(2)] == [0, 20]
    assert reused_exactly(cache, prompt(50)) == 20


def test_a_row_that_ends_early_is_reusable_up_to_its_end(cache):
    ids = torch.cat([prompt(20), prompt(20, seed=1)])
    end = cache.model.generate(ids, max_new_tokens=3)[0, -1].item()
    answered = cache.generate(ids, max_new_tokens=20, eos_token_id=end)
    assert reused_exactly(cache, joined(answered[:1, :23], prompt(5))) == 23


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5},
        {"prefill_chunk_size": 5},
    ],
)
def test_ways_of_decoding(cache, options):
    ids = torch.cat([prompt(32), prompt(32, seed=1)])
    assert [reused_exactly(cache, ids, **options) for _ in range(2)] == [0, 62]
    for sequence in run(cache, ids, **options).sequences:
        assert reused_exactly(cache, sequence[None]) >= 32


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
        {"position_ids": torch.arange(40)[None] * 2},
        {"inputs_embeds": torch.ones(1, 40, 64)},
        {"output_hidden_states": True},
    ],
)
def test_what_cannot_be_identified_runs_without_the_cache(cache, options, caplog):
    run(cache, prompt(40))
    assert [reused_exactly(cache, prompt(40), **options) for _ in range(2)] == [0, 0]
    assert caplog.text.count("Running without the prefix cache") == 1
    assert reused_exactly(cache, prompt(40)) == 39


def test_a_tokenizers_output_can_be_unpacked(cache):
    inputs = {"input_ids": prompt(20), "attention_mask": torch.ones(1, 20), "max_new_tokens": 2}
    with torch.inference_mode():
        assert torch.equal(cache.generate(**inputs), cache.model.generate(**inputs))
    assert reused_exactly(cache, prompt(20)) == 19


def test_load_and_save_around_a_forward(cache):
    ids = prompt(40)
    for expected in (0, 39):
        past = cache.load(ids)
        assert past.get_seq_length() == expected
        logits = cache.model(ids[:, expected:], past_key_values=past).logits
        assert torch.allclose(logits[:, -1], cache.model(ids).logits[:, -1], atol=TOLERANCE)
        assert cache.save(ids, past) == 40


def test_padded_rows_are_saved_only_at_their_true_positions(cache, caplog):
    ids, mask = left_pad([prompt(40), prompt(20, seed=1)])
    assert cache.save(ids, cache.model(ids, attention_mask=mask).cache, mask) == 40
    assert "position_ids" in caplog.text
    positions = (mask.cumsum(-1) - 1).clamp(0)
    past = cache.model(ids, attention_mask=mask, position_ids=positions).cache
    assert cache.save(ids, past, mask, positions) == 60
    assert cache.load(ids, mask, positions).get_seq_length() == 39
    assert reused_exactly(cache, prompt(20, seed=1)) == 19


def test_positions_that_a_model_ignores_do_not_count(store, caplog):
    sizes = {"decoder_layers": 3, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}
    cache = PrefixCache(tiny_model("bart", init_std=0.2, **sizes), store)
    ids, mask = left_pad([prompt(40), prompt(20, seed=1)])
    positions = (mask.cumsum(-1) - 1).clamp(0)
    past = cache.load(ids, mask, positions)
    cache.model(ids, attention_mask=mask, position_ids=positions, cache=past)
    assert cache.save(ids, past, mask, positions) == 40
    assert "takes no position_ids" in caplog.text
    assert reused_exactly(cache, prompt(20, seed=1)) == 0


def test_a_cache_is_not_saved_under_other_tokens(cache):
    run(cache, prompt(40))
    past = cache.load(prompt(40))
    for ids in (prompt(40)[:, 20:], prompt(40, seed=1), prompt(40).expand(2, -1), [1, 2]):
        with pytest.raises(LayoutError):
            cache.save(ids, past)
    with pytest.raises(LayoutError, match="tuple"):
        cache.save(prompt(40), ())


@pytest.mark.slow
def test_a_store_that_is_absent_frozen_or_killed_only_costs_hits(address, monkeypatch, caplog):
    monkeypatch.setenv("KVFERRY_TIMEOUT_S", "0.3")
    caplog.set_level(logging.INFO)
    with PrefixCache(tiny_model(), address) as cache:
        assert [reused_exactly(cache, prompt(40)) for _ in range(2)] == [0, 0]
        assert caplog.text.count("Going on without the store") == 1
        with serve("--listen", address, "--memory", "1MiB") as server:
            assert [reused_exactly(cache, prompt(40)) for _ in range(2)] == [0, 39]
            frozen = freeze(server.process)
            assert reused_exactly(cache, prompt(40)) == 0
            frozen.resume()
            eventually(lambda: reused_exactly(cache, prompt(40)) == 39)
            server.process.kill()
        assert reused_exactly(cache, prompt(40)) == 0


def test_a_small_store_keeps_the_start_of_a_long_prompt(address):
    with (
        serve("--listen", address, "--memory", "40KiB"),
        PrefixCache(tiny_model(), address) as cache,
    ):
        assert [reused_exactly(cache, prompt(200)) for _ in range(2)] == [0, 48]
