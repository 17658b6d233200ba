"""Facts that only the running worker and its model's modules hold."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerBase

from kvferry.cache.checkpoints import UnidentifiedError
from kvferry.engines.vllm.views import Layer
from kvferry.errors import UnsupportedModelError


def list_callers[T](caller_type: type[T]) -> list[T]:
    """Return `self` of each method on the call stack that has this type, innermost first.

    vLLM gives a connector no reference to its worker, its engine core or its parent connector.
    """
    frames = traceback.walk_stack(inspect.currentframe())
    candidates = (frame.f_locals.get("self") for frame, _ in frames)
    return [candidate for candidate in candidates if isinstance(candidate, caller_type)]


def is_called_from(function_name: str) -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == function_name for frame, _ in frames)


def calling_worker() -> Any:
    """The worker that is creating this connector. vLLM offers no other way to the model."""
    workers = list_callers(WorkerBase)
    if not workers:
        raise UnsupportedModelError(
            "The connector was not created by a vLLM worker. Use a release that docs/vllm.md lists."
        )
    return workers[0]


def call_before(owner: Any, method: str, action: Callable[..., object]) -> None:
    """From now on, each call of this one object's method is shown to `action` first."""
    original = getattr(owner, method)

    def shown(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, shown)


def models_of(worker: Any) -> list[torch.nn.Module]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


def cached_modules(vllm_config: Any, kv_cache_config: Any) -> dict[str, Any]:
    """By name. A layer that reads another's cache is not among them."""
    modules = vllm_config.compilation_config.static_forward_context
    return {
        name: modules[name] for each in kv_cache_config.kv_cache_tensors for name in each.layers
    }


def read_layers(vllm_config: Any, worker: Any, modules: dict[str, Any]) -> dict[str, Layer]:
    parents = {
        child: parent
        for model in models_of(worker)
        for parent in model.modules()
        for child in parent.children()
    }
    ranks = vllm_config.parallel_config.tensor_parallel_size
    return {
        name: Layer(
            module.get_attn_backend().get_name(),
            _variant(vllm_config, module),
            _head_replicas(module, parents.get(module), ranks),
        )
        for name, module in modules.items()
    }


def require_causal(modules: dict[str, Any]) -> None:
    if any(isinstance(module, PrefillPrefixLMAttention) for module in modules.values()):
        raise UnidentifiedError("each token's KV in this model depends on the whole prompt")


def read_kv_scales(modules: dict[str, Any]) -> dict[str, list[float]]:
    return {
        name: [module._k_scale_float, module._v_scale_float]
        for name, module in modules.items()
        if hasattr(module, "_k_scale_float") and module.kv_cache_dtype != "auto"
    }


def _variant(vllm_config: Any, module: Any) -> str:
    if not hasattr(module, "kv_cache_dtype"):  # a recurrent layer, laid out by its device's kernels
        return f"on {current_platform.device_type}"
    words, dtype = [], module.kv_cache_dtype
    if module.get_attn_backend().get_name() == "CPU_ATTN":
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        model_dtype, block_size = (
            vllm_config.model_config.dtype,
            vllm_config.cache_config.block_size,
        )
        words.append(_get_attn_isa(model_dtype, block_size, module.head_size, dtype))
    if dtype not in ("auto", "float16", "bfloat16"):  # the tensor then says only uint8
        words += [dtype, str(current_platform.fp8_dtype())]
    return " ".join(words)


def _head_replicas(module: Any, parent: Any, ranks: int) -> int:
    """When in doubt it is 1, which can only make ranks share less."""
    if hasattr(module, "groups_ssm_state_size"):  # Mamba 2 copies a lone group to every rank
        return ranks if getattr(module.norm, "n_groups", None) == 1 else 1
    siblings = parent.modules() if parent else ()
    projections = [each for each in siblings if isinstance(each, QKVParallelLinear)]
    if len(projections) != 1 or projections[0].tp_size != ranks:
        return 1
    is_same = projections[0].num_kv_heads == getattr(module, "num_kv_heads", None)
    return int(projections[0].num_kv_head_replicas) if is_same else 1
