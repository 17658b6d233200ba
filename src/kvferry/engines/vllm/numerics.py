"""vLLM's environment variables and options that change KV values by more than rounding.

These are the switches that select a quantization, a lower precision, another page layout or
another computation. A switch that only selects a kernel is omitted, as is the GPU model.
tests/vllm/scheduler/test_numerics.py fails on a release with a switch that nobody has reviewed.
"""

import os
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

DEFAULT_VARIES = object()
"""The default of a variable for which vLLM's releases disagree. Every explicit value differs."""

VARIABLE_DEFAULTS: dict[str, object] = {
    "VLLM_B12X_MOE_FP4_FORCE_A16": False,
    "VLLM_BATCH_INVARIANT": False,
    "VLLM_CPU_INT4_W4A8": True,
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE": False,
    "VLLM_FLOAT32_MATMUL_PRECISION": "highest",
    "VLLM_FP8_MOE_REQUANT": "none",
    "VLLM_FP8_MOE_REQUANT_ACT": "a8w4",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": None,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_HUMMING_USE_F16_ACCUM": False,
    "VLLM_MLA_DISABLE": False,
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
    "VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS": False,
    "VLLM_ROCM_FP8_MFMA_PAGE_ATTN": False,
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "",
    "VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE": "fp32",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "NONE",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": False,
    "VLLM_ROCM_USE_AITER_FP4BMM": DEFAULT_VARIES,
    "VLLM_ROCM_USE_AITER_FP8BMM": DEFAULT_VARIES,
    "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": False,
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4": None,
    "VLLM_ROCM_USE_AITER_MOE_SITUV2": "auto",
    "VLLM_STRICT_QUANT_SCHEME": False,
    "VLLM_USE_DEEP_GEMM_E8M0": True,
}

OPTION_DEFAULTS: dict[str, object] = {
    "attention_config.disable_flashinfer_q_quantization": False,
    "attention_config.indexer_kv_dtype": "auto",
    "attention_config.use_non_causal": False,
    "attention_config.use_prefill_query_quantization": False,
    "speculative_config.custom_method": None,
    "speculative_config.kv_cache_dtype": None,
    "speculative_config.speculator_options": None,
}


def get_numerics_overrides(vllm_config: Any) -> dict[str, object]:
    """Return the value of each switch that applies to this engine and differs from its default."""
    overrides = {}
    for name, default in VARIABLE_DEFAULTS.items():
        if name in os.environ and _is_applicable(name):
            value = getattr(envs, name)
            if value != default:
                overrides[name] = value
    for name, default in OPTION_DEFAULTS.items():
        section, option = name.split(".")
        value = getattr(getattr(vllm_config, section), option, default)
        if value != default:
            overrides[name] = value
    return overrides


def _is_applicable(variable: str) -> bool:
    """Return whether this release of vLLM reads `variable` on this platform."""
    if variable.startswith("VLLM_ROCM_") and not current_platform.is_rocm():
        return False
    if variable.startswith("VLLM_CPU_") and not current_platform.is_cpu():
        return False
    return variable in envs.environment_variables
