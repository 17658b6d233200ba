"""Every kind of cache group, at lengths around its edges. A hit on incomplete state is fatal."""

import pytest

from kvferry.cache import pieces
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.pages import WINDOW
from tests.vllm.support.simulated import Plan, WrongKVError

MODELS = {
    "full": Plan(),
    "window": Plan(("window", "full", "window", "window")),
    "window a multiple of the block": Plan(("window", "full"), block=8),
    "only windows": Plan(("window",) * 2),
    "chunk": Plan(("chunk", "full")),
    "mamba": Plan(("MAMBA2", "full", "MAMBA2", "MAMBA2")),
    "mamba with checkpoints": Plan(("MAMBA2", "full"), checkpoints=True),
    "all kinds": Plan(("MAMBA2", "full", "window"), step_tokens=48),
    "latent": Plan(("latent",) * 2),
    "draft": Plan(("full", "full", "draft")),
}
every_model = pytest.mark.parametrize("plan", MODELS.values(), ids=MODELS)
LENGTHS = [1, 2, 15, 16, 17, WINDOW - 1, WINDOW, WINDOW + 1, 47, 48, 49, 55, 56, 64, 65, 127, 200]


def whole(plan, tokens):
    return max(0, tokens - tokens % plan.block)


@every_model
def test_a_repeated_prompt_hits_up_to_its_last_whole_block(start, store, plan):
    writer, reader = start(plan), start(plan)
    for length in LENGTHS:
        prompt = prompt_of(length, seed=length)
        first = writer.generate(prompt)
        writer.settle()
        again = reader.generate(prompt)
        assert (first.loaded, again.loaded) == (0, whole(plan, length - 1)), length
        assert again.tokens == first.tokens
    reader.settle()
    assert writer.used_blocks() == reader.used_blocks() == 0


@every_model
@pytest.mark.parametrize("is_async", [False, True])
def test_the_next_turn_reuses_what_was_generated(start, store, plan, is_async):
    if is_async and "draft" in plan.layers:
        plan = Plan()  # the stand-in workers draft only in step with the scheduler
    writer, reader = start(plan, is_async=is_async), start(plan, is_async=is_async)
    for count in range(40, 58):
        prompt = prompt_of(30, seed=count)
        text = prompt + writer.generate(prompt, count).tokens
        writer.settle()
        loaded = reader.generate(text + prompt_of(5)).loaded
        # vLLM has by then dropped the oldest block of a window that is no multiple of a block.
        is_uneven = "window" in plan.layers and "MAMBA2" not in plan.layers and WINDOW % plan.block
        if is_uneven and (len(text) - 1) % plan.block >= (WINDOW - 1) % plan.block:
            assert loaded >= whole(plan, len(prompt))
        else:
            assert loaded == whole(plan, len(text) - 1), count


@every_model
def test_a_local_hit_is_extended_from_the_store(start, store, plan):
    writer, reader = start(plan), start(plan)
    for length in (17, 33, 49, 65, 97):
        prompt = prompt_of(120, seed=length)
        reader.generate(prompt[:length])
        writer.generate(prompt)
        writer.settle()
        reply = reader.generate(prompt)
        assert reply.computed == 120 - whole(plan, 119)
        assert 0 < reply.loaded <= whole(plan, 119) - whole(plan, length - 1) + 2 * plan.block


@every_model
@pytest.mark.parametrize("is_async", [False, True])
def test_a_hand_off_moves_the_partial_block_too(start, plan, is_async):
    is_async &= "draft" not in plan.layers
    prefill, decode = start(plan, is_async=is_async), start(plan, is_async=is_async)
    for length in LENGTHS:
        prompt = prompt_of(length, seed=length)
        reply = decode.generate(prompt, 20, prefill.prefill(prompt))
        assert (reply.loaded, reply.computed) == (length - 1, 1), length
    prefill.run_until(lambda: not prefill.scheduler.has_requests())
    assert prefill.used_blocks() == 0


def test_a_recurrent_model_without_prefix_caching_is_only_handed_off(start, store, caplog):
    plan = Plan(("MAMBA2", "full"), prefix_caching=False)
    prefill, decode, prompt = start(plan), start(plan), prompt_of(100)
    assert decode.generate(prompt, 4, prefill.prefill(prompt)).loaded == 99
    assert store.status()["tiers"]["memory"]["entries"] == 0
    assert "--enable-prefix-caching" in caplog.text


@pytest.mark.parametrize("name", ["window", "mamba", "all kinds", "draft"])
def test_losing_any_entry_gives_a_shorter_hit_or_none(start, store, name, monkeypatch):
    plan, written, entries = MODELS[name], {}, pieces._entries

    def note(*args):
        keys, rows = entries(*args)
        written.update(dict.fromkeys(keys))
        return keys, rows

    writer, reader, prompt = start(plan), start(plan), prompt_of(100)
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "_entries", note)
        writer.generate(prompt)
        writer.settle()
    monkeypatch.setattr(pieces, "write", lambda *args: ([], 0))
    hits = []
    for key in written:
        (value,) = store.get([key])
        store.delete([key])
        hits.append(reader.generate(prompt).loaded)
        reader.forget()
        store.put([key], [value])
    assert reader.generate(prompt).loaded == 96
    assert min(hits) < 96
    assert name == "mamba" or len(set(hits)) > 1  # that one has a state only at its end


@pytest.mark.parametrize("name", ["full", "mamba"])
def test_the_control_a_flipped_byte_is_noticed(start, store, name, monkeypatch):
    put = type(store).put

    def put_zeros(self, keys, rows, **options):
        is_kv = hasattr(rows, "sizes")
        return put(self, keys, [bytes(size) for size in rows.sizes] if is_kv else rows)

    monkeypatch.setattr(type(store), "put", put_zeros)
    engine = start(MODELS[name])
    engine.generate(prompt_of(100))
    engine.forget()
    with pytest.raises(WrongKVError):
        engine.generate(prompt_of(100))


def test_a_draft_models_kv_is_not_reused_before_another_next_token(start, store):
    engine, prompt = start(MODELS["draft"]), prompt_of(100)
    engine.generate(prompt)
    engine.forget()
    assert engine.generate([*prompt[:64], 0, *prompt[65:]]).loaded == 48


@pytest.mark.parametrize("name", ["window", "mamba", "mamba with checkpoints"])
def test_a_snapshot_is_kept_where_prompts_are_seen_to_branch(start, store, name):
    engine, document = start(MODELS[name]), prompt_of(150)
    loaded = []
    for question in range(3):
        loaded.append(engine.generate(document + prompt_of(500, seed=1 + question)).loaded)
        engine.forget()
    assert loaded == [0, 0, 144]


def test_windows_are_stored_sparsely_but_reach_back_from_the_end(start, store):
    plan = Plan(("window", "full"), max_tokens=4200, blocks=600, step_tokens=256)
    engine, document = start(plan), prompt_of(4096)
    engine.generate(document)
    engine.forget()
    every_layer = 4096 * 2 * plan.heads * 2 * 8 * 4
    assert store.status()["tiers"]["memory"]["used_bytes"] < 0.62 * every_layer
    assert engine.generate(document[:3900] + prompt_of(50, seed=1)).loaded == 3888
    engine.forget()
    assert engine.generate(document[:2000] + prompt_of(50, seed=1)).loaded == 1920


def test_a_window_that_vllm_replays_is_handed_off_but_not_stored(start, store):
    plan = Plan(("latent", "replayed"))
    prefill, decode, reader, prompt = start(plan), start(plan), start(plan), prompt_of(200)
    assert decode.generate(prompt, 4, prefill.prefill(prompt)).computed == 1
    prefill.settle()
    assert reader.generate(prompt).computed == 200 - 192 + WINDOW
    assert store.status()["tiers"]["memory"]["entries"] == 192 // 16 + 1  # and the list of tilings


def test_what_came_from_the_store_is_not_saved_again(start, store, monkeypatch):
    engine, prompt, writes = start(Plan()), prompt_of(100), []
    engine.generate(prompt)
    engine.forget()
    monkeypatch.setattr(pieces, "write", lambda *args: writes.append(args) or ([], 0))
    assert engine.generate(prompt, 2).loaded == 96
    engine.forget()
    assert not writes
    engine.generate(prompt + prompt_of(16), 2)
    engine.settle()
    assert writes


def test_a_replayed_window_is_right_at_every_length_around_its_edges(start, store):
    plan = Plan(("latent", "replayed"))
    prefill, decode, reader = start(plan), start(plan), start(plan)
    for length in LENGTHS:
        prompt = prompt_of(length, seed=length)
        handed = decode.generate(prompt, 4, prefill.prefill(prompt))
        prefill.settle()
        stored = reader.generate(prompt, 4)
        assert stored.tokens == handed.tokens
        assert stored.computed == length - max(0, whole(plan, length - 1) - WINDOW), length
