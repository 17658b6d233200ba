"""Windows and recurrent states, judged by logits against the same model with no cache."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvferry
from kvferry.cache import pieces
from kvferry.engines.transformers import PrefixCache
from kvferry.errors import LayoutError, SettingsError
from tests.support.models import (
    HYBRIDS,
    STATE_MODELS,
    TOLERANCE,
    WINDOW,
    WINDOW_MODELS,
    joined,
    left_pad,
    logit_gap,
    prompt,
    reused_exactly,
    run,
    tiny_hybrid,
    tiny_model,
)

every_hybrid = pytest.mark.parametrize("kind", HYBRIDS)
one_of_each = pytest.mark.parametrize("kind", ["gemma2", "mistral", "granitemoehybrid"])
DOCUMENT = prompt(340)


def asking(shared, seed=1, tokens=5):
    question = prompt(tokens, seed)
    question[0, 0] = 2  # which no document has
    return joined(DOCUMENT[:, :shared], question)


def gap_after(model, ids, past):
    with torch.no_grad():
        warm = model(ids[:, int(past.get_seq_length()) :], cache=past).logits[:, -1]
        return (warm - model(ids).logits[:, -1]).abs().max()


@pytest.fixture
def written(monkeypatch):
    """The kind of group of each entry that is saved, by key."""
    kinds, entries = {}, pieces._entries

    def note(prefix, *args):
        keys, rows = entries(prefix, *args)
        kinds.update(dict.fromkeys(keys, prefix.group.kind))
        return keys, rows

    monkeypatch.setattr(pieces, "_entries", note)
    return kinds


@every_hybrid
def test_a_text_resumes_from_its_end_at_lengths_around_the_edges(store, kind):
    cache = PrefixCache(tiny_hybrid(kind), store)
    for length in (1, 2, 15, 16, 17, WINDOW - 1, WINDOW, WINDOW + 1, 39, 40, 48, 70):
        seen = prompt(length, seed=length)
        store.clear()
        assert reused_exactly(cache, seen, new_tokens=1) == 0
        again = length - 1 - (length - 1) % 16 if kind in STATE_MODELS else length - 1
        assert reused_exactly(cache, seen, new_tokens=1) == again
        assert reused_exactly(cache, joined(seen, prompt(20)), new_tokens=2) == length
        assert cache.last.replayed_tokens == 0


@every_hybrid
def test_a_chat_reuses_its_replies(store, kind):
    cache, history = PrefixCache(tiny_hybrid(kind), store), prompt(21)
    for turn, new_tokens in enumerate((3, 45, 10)):
        answered = cache.generate(history, max_new_tokens=new_tokens, suppress_tokens=[0])
        history = joined(answered, prompt(7, seed=turn))
        past = cache.load(history)
        assert (past.get_seq_length(), cache.last.replayed_tokens) == (answered.shape[1] - 1, 0)
        assert gap_after(cache.model, history, past) < TOLERANCE


@every_hybrid
def test_any_block_resumes_and_a_branch_is_then_kept(store, kind):
    cache = PrefixCache(tiny_hybrid(kind), store)
    run(cache, joined(DOCUMENT, prompt(300, seed=9)), new_tokens=1)
    for shared in (200, 16, 100, 47):
        whole = shared - shared % 16
        assert (
            reused_exactly(cache, asking(shared, tokens=60)) + cache.last.replayed_tokens == whole
        )
        assert cache.last.replayed_tokens
        assert reused_exactly(cache, asking(shared, seed=2)) >= whole


@pytest.mark.parametrize(("kind", "windows"), [("gpt_oss", 2), ("gemma3_text", 3), ("mistral", 4)])
def test_exact_replay_computes_what_the_windows_need_and_writes_no_stored_row(store, kind, windows):
    model, computed = tiny_hybrid(kind, sliding_window=33), []
    cache = PrefixCache(model, store)
    saved = run(cache, joined(DOCUMENT, prompt(600, seed=9)), new_tokens=1).cache
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0]))
    past = cache.load(asking(320))
    assert torch.equal(joined(*computed), DOCUMENT[:, 320 - windows * 32 : 320])
    for before, after in zip(saved.layers, past.layers, strict=True):
        assert after.is_sliding or torch.equal(before.keys[:, :, :320], after.keys)
    assert gap_after(model, asking(320), past) < TOLERANCE


@one_of_each
@pytest.mark.parametrize("is_late", [False, True])
def test_losing_any_entry_costs_only_time(store, kind, is_late, written, monkeypatch):
    cache, ids, get = PrefixCache(tiny_hybrid(kind), store), asking(70), store.get
    run(cache, DOCUMENT[:, :70], new_tokens=1)
    reused = set()
    for key in list(written):
        (value,) = get([key])
        if is_late:
            monkeypatch.setattr(
                store, "get", lambda *a, key=key, **k: store.delete([key]) and get(*a, **k)
            )
        else:
            store.delete([key])
        assert gap_after(cache.model, ids, cache.load(ids)) < TOLERANCE
        reused.add(cache.last.reused_tokens)
        store.put([key], [value])
    assert min(reused) < max(reused) == 70


@one_of_each
def test_the_control_with_a_zeroed_snapshot_fails(store, kind, written):
    cache = PrefixCache(tiny_hybrid(kind), store)
    run(cache, DOCUMENT[:, :70], new_tokens=1)
    keys = [key for key, group in written.items() if group != "full"]
    zeros = [bytes(len(value)) for value in store.get(keys)]
    store.delete(keys)
    store.put(keys, zeros)
    assert gap_after(cache.model, asking(70), cache.load(asking(70))) > 10 * TOLERANCE


@pytest.mark.parametrize("kind", ["gemma2", "granitemoehybrid"])
def test_snapshots_are_evicted_before_the_rows_under_them(kind, written):
    with kvferry.connect(memory="512KiB") as store:
        cache = PrefixCache(tiny_hybrid(kind), store)
        run(cache, DOCUMENT[:, :100], new_tokens=20)
        cache.load(asking(96))
        full = [key for key, group in written.items() if group == "full"][:6]
        snapshots = [key for key, group in written.items() if group != "full"]
        for filler in range(512):
            if not any(store.contains(snapshots)):
                break
            store.put([str(filler)], [bytes(1024)])
        assert not any(store.contains(snapshots))
        assert all(store.contains(full))


@every_hybrid
@pytest.mark.slow
def test_padded_rows_resume_each_in_its_own_way(store, kind):
    cache = PrefixCache(tiny_hybrid(kind), store)
    run(cache, joined(DOCUMENT, prompt(300, seed=9)), new_tokens=1)
    prompts = [asking(150), asking(100, tokens=9), asking(60, tokens=40)]
    for batch in prompts, [*prompts, prompt(3, seed=5)]:
        ids, mask = left_pad(batch)
        reused = [reused_exactly(cache, ids, attention_mask=mask) for _ in range(2)]
        assert kind == "mamba2" or reused[1] == mask.sum() - len(batch)
    for alone in prompts:
        reused_exactly(cache, joined(cache.model.generate(alone, max_new_tokens=4), prompt(3)))


@one_of_each
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 5},
    ],
)
@pytest.mark.slow
def test_ways_of_decoding(store, kind, options):
    cache, ids = PrefixCache(tiny_hybrid(kind), store), torch.cat([prompt(50), prompt(50, seed=1)])
    assert [reused_exactly(cache, ids, new_tokens=20, **options) for _ in range(2)] == [0, 98]
    for sequence in run(cache, ids, new_tokens=20, **options).sequences:
        assert reused_exactly(cache, sequence[None]) >= 48 * (kind in WINDOW_MODELS)


@one_of_each
def test_holes_in_the_mask_and_rows_that_end_early(store, kind):
    cache, ids = PrefixCache(tiny_hybrid(kind), store), torch.cat([prompt(60), prompt(60, seed=1)])
    end = cache.model.generate(ids, max_new_tokens=3)[0, -1].item()
    answered = cache.generate(ids, max_new_tokens=40, eos_token_id=end)
    assert (
        reused_exactly(cache, joined(answered[:1, :63], prompt(5))) + cache.last.replayed_tokens
        >= 48
    )
    mask = torch.ones_like(ids)
    mask[0, 40] = 0
    for _ in range(2):
        reused_exactly(cache, ids, attention_mask=mask)
    reused_exactly(cache, ids[:1])


@one_of_each
def test_a_cache_that_did_not_come_from_load_is_saved_too(store, kind):
    cache = PrefixCache(tiny_hybrid(kind), store)
    assert cache.save(DOCUMENT[:, :150], cache.model(DOCUMENT[:, :150]).cache) == 150
    assert reused_exactly(cache, asking(150)) + cache.last.replayed_tokens == 150


def test_a_cache_that_is_copied_cropped_and_fed_other_tokens_saves_what_it_holds(store):
    cache = PrefixCache(tiny_hybrid("gemma2"), store)
    past = copy.deepcopy(cache.load(DOCUMENT[:, :100]))
    past.activate_past_recording()
    cache.model(DOCUMENT[:, :100], cache=past)
    past.crop(-60)
    ids = asking(40, tokens=60)
    cache.model(ids[:, 40:], cache=past)
    past.crop(0)
    assert cache.save(ids, past) == 100
    assert [reused_exactly(cache, ids[:, :stop]) for stop in (49, 65, 100)] == [48, 64, 99]


@every_hybrid
@pytest.mark.slow
def test_a_hand_off_moves_windows_and_states(store, kind):
    model = tiny_hybrid(kind)
    with (
        kvferry.connect(store.address, namespace="decode") as own,
        PrefixCache(model, store) as prefill,
        PrefixCache(model, own) as decode,
    ):
        for length in (1, 2, WINDOW, WINDOW + 1, 70):
            ids = prompt(length, seed=length)
            offer = prefill.prefill(ids)
            assert reused_exactly(decode, ids, offer.ticket) == length - 1
            assert offer.wait(10) == "pulled"
        ids = torch.cat([asking(100), prompt(105, seed=3)])
        run(decode, ids[1:, :64], new_tokens=1)
        reused_exactly(decode, ids, [prefill.prefill(ids[:1]).ticket, None])
        assert decode.last.reused_tokens + decode.last.replayed_tokens == 2 * 64


def test_a_window_cannot_be_cropped_past_what_it_holds(store):
    cache = PrefixCache(tiny_hybrid("mistral"), store)
    run(cache, DOCUMENT[:, :50])
    past = cache.load(asking(50))
    past.activate_past_recording()
    with pytest.raises(LayoutError, match="no longer has"):
        past.crop(-25)


def test_states_are_saved_only_under_the_tokens_that_made_them(store):
    cache, other = PrefixCache(tiny_hybrid("lfm2"), store), prompt(120, seed=4)
    output = run(cache, prompt(50, seed=3), do_sample=True, num_return_sequences=2)
    assert cache.save(output.sequences, output.cache) == 2 * 53
    past = run(cache, prompt(50, seed=5), new_tokens=1).cache
    past.reset()
    cache.model(other, cache=past)
    cache.save(other, past)
    reused_exactly(cache, other[:, :50])


def test_a_cache_that_records_its_past_does_not_spoil_a_states_entry(store):
    cache = PrefixCache(tiny_hybrid("lfm2"), store)
    past = cache.load(DOCUMENT[:, :50])
    past.activate_past_recording()
    cache.save(DOCUMENT[:, :50], cache.model(DOCUMENT[:, :50], cache=past).cache)
    run(cache, DOCUMENT[:, :50], new_tokens=1)
    assert reused_exactly(cache, asking(50)) == 50


def test_multimodal_gemma_3_is_cached_up_to_its_first_image(store):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    text = tiny_hybrid("gemma3_text").config
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=2
    )
    cache = PrefixCache(AutoModelForCausalLM.from_config(config).eval(), store)
    assert [reused_exactly(cache, DOCUMENT[:, :70]) for _ in range(2)] == [0, 69]
    with_image = asking(100)
    assert cache.save(with_image, cache.model(with_image, cache=cache.load(prompt(1))).cache) == 100


def test_a_model_that_forgets_its_position_must_be_given_it(store):
    model = tiny_model("bamba", attn_layer_indices=[1], mamba_n_heads=8, mamba_d_state=8)
    cache = PrefixCache(model, store)
    assert [reused_exactly(cache, asking(50, seed)) for seed in (1, 2)] == [0, 48]
    with pytest.raises(LayoutError, match="Pass position_ids"):
        cache.load(asking(50))

    with model.model.layers[0].register_forward_hook(lambda *_: None):
        made_while_off = PrefixCache(model, store)
    with pytest.raises(LayoutError, match="Pass position_ids"):
        made_while_off.load(asking(50))


def test_bounded_replay_is_approximate_and_never_reaches_an_exact_reader(store, caplog):
    model, ids = tiny_hybrid("gemma3_text"), asking(208)
    with (
        PrefixCache(model, store) as exact,
        PrefixCache(model, store, replay="bounded") as bounded,
    ):
        run(bounded, joined(DOCUMENT, prompt(300, seed=9)), new_tokens=1)
        past = bounded.load(ids)
        assert (bounded.last.reused_tokens, bounded.last.replayed_tokens) == (208 - WINDOW, WINDOW)
        assert gap_after(model, ids, past) > 10 * TOLERANCE
        assert exact.save(ids, past) == 0
        assert 'replay="bounded"' in caplog.text
        assert logit_gap(run(bounded, ids), run(model, ids)) > 10 * TOLERANCE
        assert reused_exactly(exact, ids, bounded.prefill(ids).ticket) == 0
    with pytest.raises(SettingsError, match="Agent"):
        PrefixCache(model, store, agent="tcp://127.0.0.1:0")
    with pytest.raises(SettingsError, match="exact"):
        PrefixCache(model, store, replay=True)


def test_bounded_replay_sees_nothing_before_its_start(store):
    model = tiny_hybrid("mistral")
    cache = PrefixCache(model, store, replay="bounded")
    run(cache, joined(DOCUMENT, prompt(300, seed=9)), new_tokens=1)
    past, start = cache.load(asking(208)), 208 - WINDOW
    alone = model(DOCUMENT[:, start:208], position_ids=torch.arange(start, 208)[None]).cache
    for ours, theirs in zip(past.layers, alone.layers, strict=True):
        assert torch.allclose(ours.keys[:, :, 1:], theirs.keys, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [("gpt_oss", 4), ("gemma3_text", 8)])
def test_a_long_document_takes_few_bytes_and_any_long_prefix_little_work(store, kind, layers):
    types = ["sliding_attention", "full_attention"] * (layers // 2)
    sizes = {"num_hidden_layers": layers, "sliding_window": 128, "max_position_embeddings": 8192}
    cache, document = (
        PrefixCache(tiny_hybrid(kind, layer_types=types, **sizes), store),
        prompt(4096),
    )
    run(cache, document, new_tokens=1)
    every_layer = 4096 * layers * 2 * 2 * 16 * 4
    assert store.status()["tiers"]["memory"]["used_bytes"] <= 0.6 * every_layer
    for shared in (2001, 2255, 2639, 3103, 3647, 4079):
        ids = joined(document[:, :shared], asking(0))
        past = cache.load(ids)
        assert shared - cache.last.reused_tokens <= 0.15 * shared
        assert gap_after(cache.model, ids, past) < TOLERANCE
