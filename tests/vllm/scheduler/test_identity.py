"""Each thing that decides KV values is changed alone, and must miss. Nothing else may."""

import json
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from kvferry.engines.vllm import prompts
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of, save_checkpoint
from tests.vllm.support.simulated import Plan

PROMPT = prompt_of(100)


def shared_tokens(writer, reader, ours=None, theirs=None):
    """What the reader takes from the writer, with a ticket and the store both at hand."""
    ours, theirs = ({"prompt": PROMPT} | (each or {}) for each in (ours, theirs))
    params = writer.prefill(**ours)
    writer.settle()
    loaded = reader.generate(params=params, **theirs).loaded
    writer.run_until(lambda: not writer.used_blocks())
    reader.forget()
    return loaded


def copy_of(checkpoint, folder, **config):
    shutil.copytree(checkpoint, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


def test_a_copy_of_the_checkpoint_elsewhere_hits(start, store, checkpoint, folder):
    copy = copy_of(checkpoint, folder / "copy", _name_or_path="elsewhere")
    Path(copy, "optimizer.pt").write_bytes(b"not loaded")
    assert shared_tokens(start(), start(checkpoint=copy)) == 99


def test_other_weights_or_settings_miss(start, store, checkpoint, folder):
    def override(config):
        config.model_config.hf_overrides = {"rms_norm_eps": 0.1}

    def halve(config):
        config.model_config.dtype = torch.float16

    readers = [
        start(checkpoint=save_checkpoint("llama", folder / "other", seed=1)),
        start(checkpoint=copy_of(checkpoint, folder / "norm", rms_norm_eps=0.1)),
        start(configure=override),
        start(configure=halve),
        start(Plan(("full",) * 4 + ("draft",))),
    ]
    writer = start()
    assert [shared_tokens(writer, reader) for reader in readers] == [0] * len(readers)


def test_other_kv_scales_miss(start, store):
    writer = start(kv_dtype="fp8", scale=0.5)
    assert shared_tokens(writer, start(kv_dtype="fp8", scale=0.25)) == 0
    assert shared_tokens(writer, start(kv_dtype="fp8", scale=0.5, tp=2)) == 99


def test_salts_keep_tenants_apart(start, store):
    writer, reader, salt = start(), start(), {"cache_salt": "a"}
    assert shared_tokens(writer, reader, salt, {"cache_salt": "b"}) == 0
    assert shared_tokens(writer, reader, salt) == 0
    assert shared_tokens(writer, reader, salt, salt) == 99


def adapter(folder, content, name="tuned", number=1, **options):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(content)
    return {"lora_request": LoRARequest(name, number, str(folder), **options)}


def test_an_adapter_is_known_by_its_content(start, store, folder):
    one = adapter(folder / "one", b"one")
    assert shared_tokens(start(), start(), one) == 0
    assert shared_tokens(start(), start(), one, adapter(folder / "two", b"two")) == 0
    assert shared_tokens(start(), start(), one, adapter(folder / "copy", b"one", "b", 2)) == 99


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_an_adapter_whose_files_change_never_poisons_the_store(start, store, folder, is_reloaded):
    """vLLM goes on with the old weights, or with the new ones and the old blocks in its cache."""
    engine = start()
    engine.generate(PROMPT[:20], **adapter(folder / "a", b"old"))
    new = adapter(folder / "a", b"new", load_inplace=is_reloaded)
    other = prompt_of(100, seed=1)
    assert shared_tokens(engine, start(), new | {"prompt": other}, new | {"prompt": other}) == 0
    if not is_reloaded:
        assert shared_tokens(start(), engine, new, new) == 0


def test_an_adapter_that_cannot_be_read_is_left_to_vllm(start, store, folder, caplog):
    lora = adapter(folder / "a", b"one")
    (folder / "a/adapter_config.json").unlink()
    assert shared_tokens(start(), start(), lora, lora) == 0
    assert "cannot be identified" in caplog.text


def image(pixel, name="chosen-by-the-client"):
    pixels = MultiModalFieldElem(torch.tensor([pixel]), MultiModalBatchedField())
    data = MultiModalKwargsItem({"pixels": pixels})
    return {"mm_features": [MultiModalFeatureSpec(data, "image", name, PlaceholderRange(40, 4))]}


@pytest.fixture
def start_with_media(start):
    def start_one():
        engine = start()
        engine.scheduler._try_schedule_encoder_inputs = lambda _, __, new, budget, **options: (
            *([], new, budget),
            *([], []),
        )
        return engine

    return start_one


def test_media_is_known_by_its_content_not_its_name(start_with_media, store):
    start = start_with_media
    assert shared_tokens(start(), start(), image(1), image(2)) == 32
    assert shared_tokens(start(), start(), image(1), image(1, "another name")) == 99


@pytest.mark.parametrize("flag", ["is_metadata_only", "encoder_input_is_fallback"])
def test_media_that_is_encoded_elsewhere_ends_the_cached_prefix(start_with_media, store, flag):
    cat, dog = image(1, "cat"), image(1, "dog")  # the data gives only their size
    for each in cat, dog:
        setattr(*each["mm_features"], flag, True)
    assert shared_tokens(start_with_media(), start_with_media(), cat, dog) == 32


@pytest.mark.parametrize(("delta", "shared"), [(0, 96), (-7, 0)])
def test_shifted_positions_reach_no_other_request(start, store, delta, shared):
    engine = start()
    engine.generate(PROMPT, params={"mrope_position_delta": delta})
    engine.settle()
    reader = start()
    assert reader.generate(PROMPT).loaded == shared
    reader.settle()  # or its save could commit after the clear
    store.clear()
    assert engine.generate(PROMPT).computed == 100 - shared


def test_a_setting_that_changes_what_an_adapter_does_is_in_its_key(start, store, folder):
    def with_embeddings(is_on):
        engine = start()
        side = engine.connector._scheduler
        settings = SimpleNamespace(enable_embedding_modules=is_on)
        side._prompts = prompts.Prompts(side._prompts._identity, 0, settings)
        return engine

    lora, writer = adapter(folder / "a", b"one"), with_embeddings(True)
    assert shared_tokens(writer, with_embeddings(False), lora, lora) == 0
    assert shared_tokens(writer, with_embeddings(True), lora, lora) == 99


def test_a_name_given_to_two_images_stops_caching_there(start_with_media, store):
    engine = start_with_media()
    engine.generate(prompt_of(60, seed=1), **image(1))
    assert shared_tokens(engine, start_with_media(), image(2), image(2)) == 32


def test_a_queued_request_is_not_saved_once_its_image_shares_a_name(start_with_media, store):
    engine = start_with_media()
    names = [engine.add(prompt_of(100, pixel), **image(pixel)) for pixel in (0, 1)]
    eventually(engine.connector._scheduler._tracked[names[1]].prompt.done)
    engine.reply(names[0])
    engine.settle()
    assert start_with_media().generate(PROMPT, **image(0)).loaded == 0


def test_an_adapter_that_is_slow_to_read_holds_up_no_request(start, store, folder, monkeypatch):
    engine, is_over = start(timeout_s=0.2), threading.Event()
    monkeypatch.setattr(prompts, "adapter_digest", lambda *args: is_over.wait(30))
    assert engine.generate(PROMPT, **adapter(folder / "a", b"one")).computed == 100
    is_over.set()


def test_prompt_embeddings_are_known_by_their_values(start, store):
    vectors = torch.arange(400.0).view(100, 4)
    changed = vectors.clone()
    changed[70, 3] = 0
    one, same, other = ({"prompt": None, "prompt_embeds": x} for x in (vectors, +vectors, changed))
    assert shared_tokens(start(), start(), one, other) == 64
    assert shared_tokens(start(), start(), one, same) == 99
    assert shared_tokens(start(), start(), one, {"prompt": [0] * 100}) == 0


@pytest.mark.parametrize("way", ["reload", "apply", "directly"])
def test_after_its_weights_change_an_engine_neither_serves_nor_shares(start, store, caplog, way):
    engine, other = start(), prompt_of(100, seed=1)
    engine.generate(PROMPT)
    engine.forget()
    if way == "reload":
        engine.core.collective_rpc("reload_weights")
    elif way == "apply":
        engine.workers[0].apply_model(lambda model: model.weight.data.add_(1))
    else:
        engine.workers[0].model.weight.data.add_(1)
    assert engine.generate(PROMPT).computed == 100
    assert shared_tokens(engine, start(), {"prompt": other}, {"prompt": other}) == 0
    assert caplog.text.count("weights may have changed") == 1
    assert start().generate(PROMPT).loaded == 96  # an engine with the old weights still hits


def test_a_hand_off_begun_as_the_weights_change_is_a_miss(start, store):
    engine = start()
    engine.core.collective_rpc("reload_weights")
    assert shared_tokens(engine, start()) == 0


def test_an_engine_built_for_weight_updates_caches_nothing(start, store, caplog):
    def extend(config):
        config.parallel_config.worker_extension_cls = "trainer.Extension"

    assert shared_tokens(start(), start(configure=extend)) == 0
    assert shared_tokens(start(configure=extend), start(), *[{"cache_salt": "a"}] * 2) == 0
    assert "weights change while it runs" in caplog.text


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("instance_suffix", ["", "_dp1"])
def test_files_replaced_during_the_start_are_not_trusted(
    start, store, checkpoint, folder, caplog, name, instance_suffix
):
    copy = copy_of(checkpoint, folder / "copy")

    def replace_files(config):
        config.instance_id += instance_suffix
        time.sleep(0.02)  # file timestamps use a coarse clock
        shutil.copy(Path(checkpoint, name), copy)

    assert shared_tokens(start(checkpoint=copy, configure=replace_files), start()) == 0
    assert f"{name} changed while the engine started" in caplog.text


def test_a_chmod_during_the_start_keeps_the_cache(start, store, checkpoint, folder):
    copy = copy_of(checkpoint, folder / "copy")

    def change_modes(config):
        time.sleep(0.02)  # file timestamps use a coarse clock
        for path in Path(copy).iterdir():
            path.chmod(0o640)

    assert shared_tokens(start(checkpoint=copy, configure=change_modes), start()) == 99


def test_a_variable_that_changes_kv_misses(start, store, monkeypatch):
    default_engine = start()
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    writer = start()
    assert shared_tokens(writer, default_engine) == 0
    assert shared_tokens(writer, start()) == 99


def test_other_secondary_weights_miss(start, store, checkpoint, folder, monkeypatch):
    def start_with_secondary(directory):
        sources = [DefaultModelLoader.Source(directory, revision=None, prefix="audio_tower.")]
        monkeypatch.setattr(torch.nn.ModuleList, "secondary_weights", sources, raising=False)
        return start()

    other_checkpoint = save_checkpoint("llama", folder / "other", seed=1)
    writer = start_with_secondary(checkpoint)
    assert shared_tokens(writer, start_with_secondary(other_checkpoint)) == 0
    assert shared_tokens(writer, start_with_secondary(checkpoint)) == 99
