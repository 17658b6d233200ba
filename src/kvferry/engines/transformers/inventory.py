"""Everything inside a model that decides its KV values, under names that no caller chose."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from kvferry.engines.transformers.objects import parts_of
from kvferry.engines.transformers.support import refuse

_SCALARS = int, float, complex, str, bytes, range, type(None), enum.Enum, np.generic
_PLAIN = *_SCALARS, torch.dtype, torch.device
_BOOKKEEPING = {
    *vars(nn.Module()),
    "_disable_adapters",
    "_gradient_checkpointing_func",
    "_is_hf_initialized",
    "_keys",
    "gradient_checkpointing",
}
_RANDOM_IN_TRAINING = ("dropout", "pdrop", "layerdrop", "jitter")
_MAX_DEPTH = 48


class Inventory:
    """A walk over the modules. `obstacle` is set if something in them cannot be identified."""

    def __init__(self, model: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.facts: list[tuple[str, str]] = []
        self.obstacle: str | None = None
        self._adapter_names = set(getattr(model, "peft_config", ()))
        self._embeddings, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._ancestors: list[int] = []
        self._visit("model", model)
        everywhere = nn.modules.module
        if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
            self.obstacle = "a global forward hook may change what its layers compute"

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self.facts.append((path, repr(value)))
        elif isinstance(value, torch.Tensor):
            self.tensors[path] = _checked_tensor(path, value)
        elif id(value) in self._ancestors:
            self.facts.append((path, f"ancestor {self._ancestors[::-1].index(id(value))}"))
        elif len(self._ancestors) == _MAX_DEPTH:
            self.obstacle = f"{path[:80]} is nested too deeply to be identified"
        elif not self.obstacle:
            self._ancestors.append(id(value))
            if isinstance(value, nn.Module):
                self._visit_module(path, value)
            elif (parts := parts_of(value)) is None:
                self.obstacle = f"{path} is a {type(value).__name__}, which cannot be identified"
            else:
                for name, part in parts:
                    self._visit(f"{path}.{name}", part)
            self._ancestors.pop()

    def _visit_module(self, path: str, module: Any) -> None:
        is_model = isinstance(module, PreTrainedModel)
        if not is_model and module is not self._head:
            self._check_hooks(path, module)
        active = None if is_model or not self._adapter_names else _active_adapters(module)
        if active is not None and _is_bypassed(module, active):
            self._visit(path, module.base_layer)
            return
        self.facts.append((path, type(module).__qualname__))
        if active is not None:
            self.facts.append((path, f"disabled {module.disable_adapters}"))
        if module.training and _differs_in_training(module):
            self.obstacle = (
                "it is in training mode, with dropout or checkpointing; call model.eval()"
            )
        for name, value in _members(module):
            if is_model and not isinstance(value, nn.Module | torch.Tensor | float):
                continue  # paths, and notes on how the model was loaded
            renamed = value if active is None else self._without_adapter_names(value, active)
            self._visit(f"{path}.{name}", renamed)

    def _check_hooks(self, path: str, module: Any) -> None:
        # Before the embeddings there are only token ids, as there are before the whole model.
        has_pre_hook = module is not self._embeddings and _has_foreign(module._forward_pre_hooks)
        if has_pre_hook or _has_foreign(module._forward_hooks) or "forward" in vars(module):
            self.obstacle = f"a hook or a patched forward on {path} may change what it computes"

    def _without_adapter_names(self, value: Any, active: list[str]) -> Any:
        """Active adapters are known by their order, and the others are left out."""
        if isinstance(value, str | list):
            names = [value] if isinstance(value, str) else value
            return [self._alias(name, active) for name in names]
        unused = self._adapter_names.difference(active)
        if isinstance(value, set):
            return {self._alias(name, active) for name in value - unused}
        if not hasattr(value, "items"):
            return value
        return {self._alias(key, active): item for key, item in value.items() if key not in unused}

    def _alias(self, name: Any, active: list[str]) -> Any:
        if not isinstance(name, str) or name not in self._adapter_names:
            return name
        return f"adapter {active.index(name)}" if name in active else "unused adapter"


def _members(module: nn.Module) -> Iterator[tuple[str, Any]]:
    attributes = vars(module)
    yield from ((name, attributes[name]) for name in sorted(attributes.keys() - _BOOKKEEPING))
    yield from module._parameters.items()
    yield from module._buffers.items()
    yield from module._modules.items()


def _active_adapters(module: Any) -> list[str] | None:
    """None unless this is one of PEFT's wrappers."""
    return list(module.active_adapters) if hasattr(type(module), "active_adapters") else None


def _is_bypassed(wrapper: Any, active: list[str]) -> bool:
    """Whether a PEFT wrapper computes just what the layer inside it does."""
    if "base_layer" not in wrapper._modules or wrapper.merged:
        return False
    holders = [getattr(wrapper, name) for name in wrapper.adapter_layer_names]
    return wrapper.disable_adapters or not any(name in held for held in holders for name in active)


def _has_foreign(hooks: Mapping[int, Any]) -> bool:
    """transformers' own hooks only record outputs."""
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks.values())
    return bool(hooks) and not all(home.startswith("transformers.") for home in homes)


def _differs_in_training(module: nn.Module) -> bool:
    kind, attributes = type(module).__name__, vars(module)
    rates = [name for name, value in attributes.items() if isinstance(value, float) and value]
    labels = f"{kind} {rates}".lower() if rates else ""
    is_random = any(word in labels for word in _RANDOM_IN_TRAINING)
    return is_random or bool(attributes.get("gradient_checkpointing"))


def _checked_tensor(path: str, tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cpu or tensor.is_cuda):
        refuse(f"{path} is on {tensor.device}, and only the CPU and CUDA are supported")
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized:
        refuse(f"{path} is a {type(tensor).__name__} whose content cannot be read")
    return tensor
