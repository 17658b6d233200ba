"""vLLM's cache groups: how much of the past each keeps, and the specification of each layer.

Newer releases name that in a group's manager. Older ones, as the build for CPUs, in its spec.
"""

from typing import Any

from vllm.v1 import kv_cache_interface as specs

from kvferry.errors import UnsupportedModelError
from kvferry.kv.keys import BLOCK_TOKENS
from kvferry.kv.resuming import Group

_HAS_MANAGERS = hasattr(specs, "ManagerConfig")
# By exact name, since a subclass keeps its blocks in some other way.
_FULL = {"FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"}
_WINDOWS = {"SlidingWindowManager", "SlidingWindowSpec", "SlidingWindowMLASpec"}
_CHUNKS = {"ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec"}
_STATES = {"MambaManager", "MambaSpec"}
_LATENTS = {"MLAAttentionSpec", "SlidingWindowMLASpec"}
_PAGES = {"AttentionSpec", "MLAAttentionSpec", "MambaSpec", "NVFP4AttentionSpec"}


def spec_of(group: Any, layer: str) -> Any:
    if _HAS_MANAGERS:
        spec = group.kv_cache_specs[layer]
        if type(spec).__name__ not in _PAGES:
            raise _unknown(type(spec))
        return spec
    spec = group.kv_cache_spec
    return spec.kv_cache_specs[layer] if isinstance(spec, specs.UniformTypeKVCacheSpecs) else spec


def is_latent(spec: Any) -> bool:
    return type(spec).__name__ in _LATENTS


def retention_of(group: Any, layer: str | None = None, row_tokens: int = BLOCK_TOKENS) -> Group:
    """In a worker, name the layer: there one group may have several specs."""
    if _HAS_MANAGERS:
        kind, terms, blocks = group.manager_cls, group.manager_config.params, group
    else:
        terms = blocks = spec_of(group, layer) if layer else group.kv_cache_spec
        kind = type(terms)
    sizes = blocks.block_size, row_tokens, blocks.prefix_cacheable
    if kind.__name__ in _FULL:
        return Group("full", 0, *sizes)
    if kind.__name__ in _WINDOWS:
        return Group("window", terms.sliding_window + terms.extra_retained_tokens, *sizes)
    if kind.__name__ in _CHUNKS:
        return Group("chunk", terms.attention_chunk_size, *sizes)
    if kind.__name__ in _STATES:
        return Group("state", 0, *sizes)
    raise _unknown(kind)


def _unknown(kind: type) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"kvferry does not know how a cache of the kind {kind.__name__} is kept. "
        "Serve this model without the connector."
    )
