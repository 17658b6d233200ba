"""The key leaves nothing out, and holds nothing that it should not."""

import copy
import dataclasses
import decimal
import functools

import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from kvferry.engines.transformers import PrefixCache
from kvferry.errors import UnsupportedModelError
from tests.support.models import prompt, reused_exactly, run, tiny_model

IDS = prompt(40)
HIT = 39


def first_keys(model):
    return model.model.layers[0].self_attn.k_proj.weight


def add_through_numpy(model):
    first_keys(model).detach().numpy()[3, 5] += 1


CHANGES = {
    "in place": lambda model: torch.nn.init.normal_(first_keys(model)),
    "through .data": lambda model: first_keys(model).data.mul_(1.5),
    "one element, through NumPy": add_through_numpy,
    "a new checkpoint": lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
    "dtype": lambda model: model.double(),
    "RoPE buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "a module's attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "configuration": lambda model: setattr(model.config, "attention_bias", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_to_a_live_model_is_a_miss(cache, change):
    run(cache, IDS)
    CHANGES[change](cache.model)
    assert [reused_exactly(cache, IDS) for _ in range(2)] == [0, HIT]


def test_old_weights_hit_again_when_they_return(cache):
    run(cache, IDS)
    first_keys(cache.model).data.neg_()
    run(cache, IDS)
    first_keys(cache.model).data.neg_()
    assert reused_exactly(cache, IDS) == HIT


def test_salts_separate_tenants(cache):
    run(cache, IDS)
    hits = [reused_exactly(PrefixCache(cache.model, cache.store, salt=salt), IDS) for salt in "aba"]
    assert hits == [0, 0, HIT]


def test_autocast_has_a_cache_of_its_own(cache):
    run(cache, IDS)
    with torch.autocast("cpu", torch.bfloat16):
        assert cache.load(IDS).get_seq_length() == 0
        run(cache, IDS)
        assert cache.load(IDS).get_seq_length() == HIT


def test_content_counts_and_paths_do_not(cache, folder):
    def hits_from(path):
        model = AutoModelForCausalLM.from_pretrained(folder / path)
        return reused_exactly(PrefixCache(model, cache.store), IDS)

    run(cache, IDS)
    cache.model.save_pretrained(folder / "served")
    assert hits_from("served") == HIT
    tiny_model(seed=1).save_pretrained(folder / "served")
    assert hits_from("served") == 0


def test_a_save_that_began_before_an_update_stays_invisible(cache):
    original = copy.deepcopy(cache.model)
    loaded, foreign = cache.load(IDS), cache.model(IDS).cache
    cache.model(IDS, cache=loaded)
    first_keys(cache.model).data.mul_(2)
    assert [cache.save(IDS, past) for past in (loaded, foreign, foreign)] == [0, 0, 0]

    def update_while_decoding(_, scores):
        first_keys(cache.model).data.mul_(1.01)
        return scores

    cache.generate(IDS, max_new_tokens=3, logits_processor=[update_while_decoding])
    assert cache.store.status()["tiers"]["memory"]["entries"] == 0
    assert reused_exactly(PrefixCache(original, cache.store), IDS) == 0


def lora(**options):
    targets = ["k_proj", "v_proj"]
    return peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)


def adapted(name="default", seed=1, config=None):
    base = tiny_model()
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config or lora(), adapter_name=name).eval()


@pytest.mark.parametrize(
    "config",
    [
        lora,
        lambda: lora(use_dora=True),
        lambda: lora(modules_to_save=["input_layernorm"]),
        lambda: peft.IA3Config(
            target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False
        ),
    ],
)
def test_adapters_count_by_content_and_not_by_name(store, config):
    def hits(model):
        return reused_exactly(PrefixCache(model, store), IDS)

    assert hits(tiny_model()) == 0
    assert hits(adapted("one", 1, config())) == 0
    assert hits(adapted("renamed", 1, config())) == HIT
    assert hits(adapted("one", 2, config())) == 0


def test_switching_scaling_merging_and_reloading_adapters(cache, folder):
    run(cache, IDS)
    model = adapted("a")
    cache = PrefixCache(model, cache.store)
    assert reused_exactly(cache, IDS) == 0
    with model.disable_adapter():
        assert reused_exactly(cache, IDS) == HIT
    model.add_adapter("b", lora())
    assert reused_exactly(cache, IDS) == HIT
    model.set_adapter("b")
    assert reused_exactly(cache, IDS) == 0
    model.set_adapter("a")
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert reused_exactly(cache, IDS) == 0
    assert reused_exactly(cache, IDS, adapter_names=["b"]) == 0
    adapted(seed=9).save_pretrained(folder)
    model.load_adapter(folder, "a")
    assert reused_exactly(cache, IDS) == 0
    model.merge_adapter()
    assert [reused_exactly(cache, IDS) for _ in range(2)] == [0, HIT]
    with model.disable_adapter():
        reused_exactly(cache, IDS)


def test_an_adapter_added_by_transformers_itself(cache):
    run(cache, IDS)
    cache.model.add_adapter(lora())
    assert [reused_exactly(cache, IDS) for _ in range(2)] == [0, HIT]


@pytest.mark.parametrize("place", ["layers.0.mlp", "embed_tokens", "layers.1"])
def test_a_steering_hook_turns_the_cache_off_while_it_is_there(cache, place):
    run(cache, IDS)
    with cache.model.model.get_submodule(place).register_forward_hook(lambda _, __, out: out + 1):
        assert [reused_exactly(cache, ids) for ids in (IDS, prompt(40, seed=1))] == [0, 0]
    assert [reused_exactly(cache, ids) for ids in (IDS, prompt(40, seed=1))] == [HIT, 0]


def test_global_hooks_and_patched_forwards_turn_it_off_too(cache):
    run(cache, IDS)
    mlp, embeddings = cache.model.model.layers[0].mlp, cache.model.model.embed_tokens
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: out + 1 if module is mlp else None
    ):
        assert reused_exactly(cache, IDS) == 0
    embeddings.forward = lambda ids: embeddings.weight[ids] * 2
    assert reused_exactly(cache, IDS) == 0


@dataclasses.dataclass
class Control:
    amount: object


def shifted(amount, hidden):
    return hidden + amount


class Steered(torch.nn.Module):
    def __init__(self, steer):
        super().__init__()
        self.steer = steer

    def forward(self, hidden):
        return self.steer(hidden) if callable(self.steer) else hidden + float(self.steer.amount)


@pytest.mark.parametrize(
    ("steer_by", "hit"),
    [
        (Control, HIT),
        (lambda amount: Control(np.array(amount)), HIT),
        (lambda amount: functools.partial(shifted, amount), HIT),
        (lambda amount: lambda hidden: hidden + amount, HIT),
        (lambda amount: Control(decimal.Decimal(amount)), 0),
    ],
)
def test_state_held_in_plain_objects_counts(cache, steer_by, hit):
    for amount in (1.0, 2.0):
        cache.model.model.layers[0].mlp = Steered(steer_by(amount))
        assert [reused_exactly(cache, IDS) for _ in range(2)] == [0, hit]


def test_what_leaves_the_kv_alone_still_hits(cache):
    run(cache, IDS)
    cache.model.gradient_checkpointing_enable()
    with cache.model.register_forward_pre_hook(lambda *_: None):
        assert reused_exactly(cache, IDS, cache_implementation="dynamic") == HIT


def test_a_peft_models_own_generation_config_is_followed(store):
    cache = PrefixCache(adapted(config=lora(task_type="CAUSAL_LM")), store)
    run(cache, IDS)
    cache.model.generation_config = GenerationConfig(num_beams=2, pad_token_id=0)
    assert reused_exactly(cache, IDS) == HIT


def test_dropout_turns_the_cache_off(store, caplog):
    cache = PrefixCache(tiny_model(attention_dropout=0.5).train(), store)
    assert [reused_exactly(cache, IDS) for _ in range(2)] == [0, 0]
    assert "model.eval()" in caplog.text
    cache.model.eval()
    assert [reused_exactly(cache, IDS) for _ in range(2)] == [0, HIT]


def t5():
    config = AutoConfig.for_model("t5", d_model=8, d_ff=8, num_layers=1, vocab_size=8)
    return AutoModelForSeq2SeqLM.from_config(config)


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
VIRTUAL_TOKENS = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny_model(sliding_window=8), "reaches past the sliding window"),
        (lambda: tiny_model("mamba").bfloat16(), "ignores its recurrent state"),
        (lambda: tiny_model("llama4_text", attention_chunk_size=8), "chunked_attention"),
        (lambda: tiny_model(rope_parameters=DYNAMIC_ROPE), "whole prompt's length"),
        (lambda: tiny_model(is_causal=False), "tokens after it"),
        (lambda: tiny_model().to("meta"), "on meta"),
        (lambda: peft.get_peft_model(tiny_model(), VIRTUAL_TOKENS), "virtual tokens"),
        (lambda: tiny_model("roberta", is_decoder=True), "positions from 0"),
        (lambda: tiny_model("git", vision_config={"num_hidden_layers": 1}), "multimodal"),
        (t5, "encoder"),
        (lambda: tiny_model().model, "not a transformers model that generates"),
        (lambda: "gpt2", "a str is not"),
    ],
)
def test_a_model_that_cannot_be_handled_is_refused(store, build, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        PrefixCache(build(), store)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("5.19.0", r"needs transformers 5\.27 or later, but 5\.19\.0 is installed.*pip install"),
        ("5.27.0", "does not keep its past in the cache that it is given"),
    ],
)
def test_a_model_that_ignores_the_cache_argument_names_the_cause(
    store, monkeypatch, version, message
):
    model = tiny_model()
    forward = type(model).forward

    def forward_without_cache(self, input_ids, past_key_values=None, **_):
        return forward(self, input_ids)

    monkeypatch.setattr(type(model), "forward", forward_without_cache)
    monkeypatch.setattr("kvferry.engines.transformers.support.transformers.__version__", version)
    with pytest.raises(UnsupportedModelError, match=message):
        PrefixCache(model, store)
