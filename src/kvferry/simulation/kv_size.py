"""The bytes of KV cache that one token takes, from a transformers configuration."""

import math
from typing import Any

from kvferry.errors import KVFerryError

_FULL_LAYER_TYPES = {"full_attention", "hybrid", "indexed_attention"}
_DEFAULT_ITEM_BYTES = 2


def compute_token_bytes(config: Any, name: str) -> int:
    """Return the bytes per token in the layers that keep every token, in the checkpoint's dtype.

    Raises:
        KVFerryError: The model, which is called `name`, has no such layer.
    """
    from transformers.cache_utils import get_layer_types_and_kwargs

    text_config = config.get_text_config()
    layer_types, _ = get_layer_types_and_kwargs(text_config)
    element_count = 0.0
    for layer_index, layer_type in enumerate(layer_types):
        layer_config = text_config.per_layer_config[layer_index]
        if layer_type in _FULL_LAYER_TYPES:
            element_count += _count_kv_elements(layer_config)
        if layer_type == "indexed_attention":
            element_count += _count_indexer_elements(layer_config, layer_index)
    if not element_count:
        raise KVFerryError(f"{name!r} has no layer that keeps every token. Give --token-bytes.")
    dtype = text_config.dtype or config.dtype
    item_bytes = int(dtype.itemsize) if dtype else _DEFAULT_ITEM_BYTES
    return math.ceil(element_count * item_bytes)


def _count_kv_elements(config: Any) -> int:
    if latent_size := _get_size(config, "kv_lora_rank"):  # MLA keeps one latent vector
        return latent_size + _get_size(config, "qk_rope_head_dim")
    key_size = _get_size(config, "head_dim") or config.hidden_size // config.num_attention_heads
    value_size = _get_size(config, "v_head_dim") or key_size
    return _count_kv_heads(config) * int(key_size + value_size)


def _count_kv_heads(config: Any) -> int:
    # Falcon's first architecture has one KV head with `multi_query`, whatever `num_kv_heads` says.
    is_multi_query = getattr(config, "multi_query", False)
    if is_multi_query and not getattr(config, "new_decoder_architecture", False):
        return 1
    return _get_size(config, "num_key_value_heads", "num_kv_heads", "num_attention_heads")


def _count_indexer_elements(config: Any, layer_index: int) -> float:
    """Return a token's share of the keys that a sparse-attention layer's indexer caches.

    An indexer has one key head, and may pool the keys of several tokens. A "shared" layer reuses
    the selection of an earlier one.
    """
    indexer_types = getattr(config, "indexer_types", None)
    if indexer_types and indexer_types[layer_index] == "shared":
        return 0
    pooled_token_count = _get_size(config, "index_kpool", "indexer_compress_ratio") or 1
    return _get_size(config, "index_head_dim", "indexer_head_dim") / pooled_token_count


def _get_size(config: Any, *names: str) -> int:
    """Return the first of the fields `names` that is set, or 0."""
    sizes = (getattr(config, name, None) for name in names)
    return int(next(filter(None, sizes), 0))
