"""The configurations in which vLLM itself rules out resuming from a cached prefix."""

from typing import Any

from vllm import envs


def find_reason_against_reuse(vllm_config: Any) -> str:
    """Return why a prefix must not be reused under `vllm_config`, or "" if it may be.

    vLLM records only that prefix caching is off, and not whether the operator or a correctness
    rule turned it off. The operator's choice alone leaves the connector on, so each rule is
    recognized by its other effects. Call this in the workers too: attention layers change only
    their own process's copy of the configuration.
    """
    model_config = vllm_config.model_config
    if model_config.pooler_config and not model_config.is_prefix_caching_supported:
        return "this model's pooling needs the hidden state of every prompt token"
    if model_config.rswa_window is not None:
        return "the KV of this model's generated tokens depends on where the prompt ended"
    if vllm_config.cache_config.enable_prefix_caching:
        return ""
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set and prefix caching is off"
    if not vllm_config.scheduler_config.enable_chunked_prefill:
        return (
            "prefix caching and chunked prefill are both off, as vLLM sets them for a model that "
            "must compute its prompt in one step. If you turned them off, turn either on"
        )
    return ""
