"""KV from a failed forward pass is neither saved nor handed off."""

import contextlib
import gc
import math

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from kvferry.engines.transformers import PrefixCache
from kvferry.errors import UnsupportedModelError
from tests.support.models import prompt, reused_exactly, run, tiny_hybrid, tiny_model

WRAPPERS = {
    "plain": lambda model: model,
    "peft": lambda model: get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).eval(),
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


def count_entries(store):
    return store.status()["tiers"]["memory"]["entries"]


@contextlib.contextmanager
def replace_output(module, replace):
    """Patch the module's class, so that the model's fingerprint stays the same."""
    forward = type(module).forward

    def patched_forward(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        return replace(output) if self is module else output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(module), "forward", patched_forward)
        yield


def raise_in(module, error_type):
    def raise_error(_):
        raise error_type

    return replace_output(module, raise_error)


@pytest.mark.parametrize("bad_value", [math.nan, math.inf])
@pytest.mark.parametrize("source", ["model.layers.2.self_attn.v_proj", "lm_head"])
def test_generate_saves_nothing_after_non_finite_values(cache, caplog, source, bad_value):
    with replace_output(cache.model.get_submodule(source), lambda output: output + bad_value):
        run(cache, prompt(40), remove_invalid_values=True)
    assert count_entries(cache.store) == 0
    assert "Not saving a cache" in caplog.text
    assert [reused_exactly(cache, prompt(40)) for _ in range(2)] == [0, 39]


@pytest.mark.parametrize("offers_early", [False, True])
@pytest.mark.parametrize("source", ["model.layers.2.self_attn.v_proj", "lm_head"])
def test_prefill_hands_off_nothing_after_nan(cache, source, offers_early):
    offers = []
    with (
        replace_output(cache.model.get_submodule(source), lambda output: output * math.nan),
        pytest.raises(UnsupportedModelError, match=r"Cannot hand off .* NaN"),
    ):
        cache.prefill(prompt(40), on_offer=offers.append if offers_early else None)
    assert [offer.wait(10) for offer in offers] == ["revoked"] * offers_early
    assert count_entries(cache.store) == 0


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_generate_and_prefill_share_nothing_after_an_exception(cache, error_type):
    offers = []
    with raise_in(cache.model.lm_head, error_type):
        with pytest.raises(error_type):
            run(cache, prompt(40))
        with pytest.raises(error_type):
            cache.prefill(prompt(40), on_offer=offers.append)
    assert offers[0].wait(10) == "revoked"
    assert count_entries(cache.store) == 0


@pytest.mark.parametrize(
    "wrapper",
    ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in ("peft", "compiled"))],
)
def test_save_rejects_a_cache_whose_last_layer_was_followed_by_a_failure(store, wrapper):
    inner = tiny_model()
    model = WRAPPERS[wrapper](inner)
    failures = [
        raise_in(inner.lm_head, KeyboardInterrupt),
        replace_output(inner.lm_head, lambda output: output * math.nan),
        contextlib.nullcontext(),
    ]
    saved_counts = []
    with torch.compiler.set_stance("force_eager"), PrefixCache(model, store) as cache:
        for failure in failures:
            past = cache.load(prompt(40))
            with failure, contextlib.suppress(KeyboardInterrupt), torch.no_grad():
                model(prompt(40), cache=past)
            saved_counts.append(cache.save(prompt(40), past))
    assert saved_counts == [0, 0, 40]


@pytest.mark.parametrize("computed_count", [0, 16])
def test_save_rejects_a_foreign_cache_with_layers_of_different_lengths(cache, computed_count):
    past = transformers.DynamicCache(config=cache.model.config)
    if computed_count:
        cache.model(prompt(40)[:, :computed_count], cache=past)
    with raise_in(cache.model.model.layers[1], RuntimeError), pytest.raises(RuntimeError):
        cache.model(prompt(40)[:, computed_count:], cache=past)
    assert cache.save(prompt(40), past) == 0
    assert count_entries(cache.store) == 0


@pytest.mark.parametrize(
    ("kind", "get_tensor"),
    [
        ("gemma2", lambda past: past.layers[1].keys),
        ("gemma2", lambda past: past.layers[0].values),
        ("lfm2", lambda past: past.layers[0].conv_states[0]),
    ],
    ids=["full", "window", "state"],
)
def test_save_rejects_one_infinite_element(store, kind, get_tensor):
    with PrefixCache(tiny_hybrid(kind), store) as cache, torch.no_grad():
        past = cache.load(prompt(40))
        cache.model(prompt(40), cache=past)
        tensor = get_tensor(past)
        tensor[(-1,) * tensor.ndim] = -math.inf
        assert cache.save(prompt(40), past) == 0
    assert count_entries(store) == 0


@pytest.mark.parametrize("is_closed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_hooks_end_with_their_prefix_cache(store, is_closed):
    model = tiny_model()
    cache = PrefixCache(model, store)
    if is_closed:
        cache.close()
    else:
        del cache
        gc.collect()
    assert not model._forward_pre_hooks
    assert not model._forward_hooks
