"""Which models have a cache that can be reused exactly. Any doubt is a refusal."""

import inspect
from typing import Any, NoReturn

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from kvferry.errors import UnsupportedModelError

_MIN_TRANSFORMERS_VERSION = (5, 27)
# Multimodal models that, up to their first image, are plain language models.
_PLAIN_ON_TEXT = {"gemma3"}
_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "conv",
    "hybrid",
    "dummy",
}


def refuse(reason: str) -> NoReturn:
    raise UnsupportedModelError(
        f"PrefixCache cannot reuse this model's cache exactly: {reason}. "
        "Change that, or use the model without the cache."
    )


def language_model(model: object) -> Any:
    """The transformers model itself, inside any wrappers of PEFT's or torch.compile's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        refuse(f"a {type(model).__name__} is not a transformers model that generates")
    _check_transformers_version(inner)
    config = inner.config
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        refuse("its cache depends on an encoder's output")
    has_media = config.get_text_config() is not config or {"vision_config", "audio_config"} & {
        *vars(config)
    }
    if has_media and config.model_type not in _PLAIN_ON_TEXT:
        refuse("it is multimodal, and keeps state outside its cache")
    if not inner._supports_default_dynamic_cache():
        refuse("it keeps a cache of its own kind")
    _check_layers(config.get_text_config())
    for module in inner.modules():
        rope_type = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_type or "longrope" in rope_type:
            refuse(f"with {rope_type} RoPE, a token's keys depend on the whole prompt's length")
    return inner


def _check_transformers_version(inner: Any) -> None:
    """Reject a release whose models take `past_key_values`, and silently ignore `cache`."""
    version = tuple(int(number) for number in transformers.__version__.split(".")[:2])
    takes_cache = "cache" in inspect.signature(inner.forward).parameters
    if version < _MIN_TRANSFORMERS_VERSION and not takes_cache:
        required = ".".join(map(str, _MIN_TRANSFORMERS_VERSION))
        raise UnsupportedModelError(
            f"PrefixCache needs transformers {required} or later, but {transformers.__version__} "
            f"is installed, in which {type(inner).__name__}.forward has no `cache` argument. "
            f'Run: pip install "transformers>={required},<6"'
        )


def _check_layers(config: Any) -> None:
    types, options = get_layer_types_and_kwargs(config)
    if others := set(types) - _LAYER_TYPES:
        refuse(f"it has layers of the type {', '.join(sorted(others))}")
    if "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        refuse("some of its layers read the KV of others")
    windows = {each["sliding_window"] for each in options if "sliding_window" in each}
    if len(windows) > 1 or any(not isinstance(size, int) or size < 2 for size in windows):
        refuse("its sliding windows are not all of one size, of 2 tokens or more")


def context_tokens(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def takes_positions(inner: Any) -> bool:
    """If not, a token's position is its column, and padding shifts it."""
    return "position_ids" in inspect.signature(inner.forward).parameters


def check_adapters(model: Any, inner: Any) -> None:
    """Adapters come and go, so this is checked for every request."""
    active = getattr(model, "active_adapters", ())
    for name, config in getattr(model, "peft_config", {}).items():
        if name not in (active() if callable(active) else active):
            continue
        if config.is_prompt_learning:
            refuse("its adapter adds virtual tokens to the prompt")
        if getattr(config, "alora_invocation_tokens", None):
            refuse("with activated LoRA, a token's keys depend on the tokens after it")
    if model is not inner and {*map(id, model.parameters())} - {*map(id, inner.parameters())}:
        refuse("its wrapper has weights of its own")
