"""What a layer asks of vLLM's cache, in the form that the installed release takes."""

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

HAS_MANAGERS = hasattr(specs, "ManagerConfig")
RETRIES_LOADS = not HAS_MANAGERS  # newer releases compute the whole prompt after a failed load
# Its one spec where groups have no managers; else its manager and its page's spec.
_CLASSES = {
    "full": ("FullAttentionSpec", "FullAttentionManager", "AttentionSpec"),
    "latent": ("MLAAttentionSpec", "FullAttentionManager", "MLAAttentionSpec"),
    "window": ("SlidingWindowSpec", "SlidingWindowManager", "AttentionSpec"),
    "replayed": ("SlidingWindowMLASpec", "SlidingWindowManager", "MLAAttentionSpec"),
    "chunk": ("ChunkedLocalAttentionSpec", "ChunkedLocalAttentionManager", "AttentionSpec"),
    "state": ("MambaSpec", "MambaManager", "MambaSpec"),
    "sink": ("SinkFullAttentionSpec", "SinkFullAttentionManager", "AttentionSpec"),
}


def layer_spec(kind, page, **terms):
    whole, manager, spec = _CLASSES[kind]
    if HAS_MANAGERS:
        return getattr(managers, manager).layer_config(getattr(specs, spec)(**page), **terms)
    return getattr(specs, whole)(**page, **terms)


def state_spec(page, is_cached, **terms):
    if HAS_MANAGERS:
        return layer_spec("state", page, enable_prefix_caching=is_cached, **terms)
    return layer_spec("state", page, mamba_cache_mode="align" if is_cached else "none", **terms)
