"""What lies inside a page of each attention backend, as its source lays it out.

vLLM gives every layer as [page, head, token, content], but only for some backends is that true.
"""

from typing import Any

from vllm.v1.kv_cache_interface import KVQuantMode

from kvferry.engines.vllm import groups
from kvferry.engines.vllm.views import Layer, View, whole_pages
from kvferry.errors import UnsupportedModelError

# Each cell is one token's key and then its value.
_PAIRS = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"),
    *("TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
}
# Each cell is one token's latent vector.
_LATENTS = {
    *("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA"),
    *("ROCM_AITER_MLA", "TOKENSPEED_MLA", "TRITON_MLA"),
}
# Only whole pages are moved.
_PAGES = {
    *("AITER_TRITON_MLA", "AMX_MLA", "DEEPSEEK_SPARSE_SWA", "DEEPSEEK_V32_INDEXER"),
    *("FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"),
    *("FLASH_ATTN_MLA_SPARSE_FA4", "FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_MLA_SPARSE_SM120"),
    *("ROCM_AITER_MLA_SPARSE", "TURBOQUANT"),
}
_KNOWN = _PAIRS | _LATENTS | _PAGES | {"CPU_ATTN", "ROCM_ATTN"}
_PLAIN_NUMBERS = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


def attention_view(layer: Layer, spec: Any, tensor: Any) -> View:
    backend, mode = layer.backend, spec.kv_quant_mode
    if backend not in _KNOWN:
        raise UnsupportedModelError(
            f"kvferry does not know the page layout of the attention backend {backend}. "
            f"Choose one of {', '.join(sorted(_KNOWN))} with --attention-backend."
        )
    is_latent = groups.is_latent(spec)
    replicas = None if is_latent else layer.head_replicas
    is_plain = mode in _PLAIN_NUMBERS and spec.tokens_per_state == 1
    own_form = f"{backend} {mode.name.lower()}"
    if is_plain and spec.num_head_slots is None and spec.state_content_bytes is None:
        if backend in (_LATENTS if is_latent else _PAIRS):
            form = "latents" if is_latent else f"keys of {spec.head_size} beside values"
            return View([tensor], "block head token dim", form, replicas)
        if backend == "CPU_ATTN":  # a head's keys, transposed for the CPU, then its values
            return View([tensor], "block head dim dim", backend, replicas)
    if backend == "TRITON_ATTN" and mode.is_per_token_head:  # each cell ends with its own scales
        return View([tensor], "block head token dim", own_form, replicas)
    if backend == "ROCM_ATTN" and is_plain and spec.num_head_slots == 2:
        # Keys, then values. Each side is by head, whatever the shape says.
        sides = [side.view(len(side), spec.num_kv_heads, -1) for side in tensor.unbind(1)]
        return View(sides, "block head dim", backend, replicas)
    return whole_pages(tensor, own_form, replicas)
