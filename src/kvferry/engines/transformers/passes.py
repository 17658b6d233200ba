"""Forward passes that kvferry makes itself."""

from typing import Any

import torch

from kvferry.engines.transformers.contents import length_of
from kvferry.engines.transformers.support import takes_positions

_PASS_TOKENS = 2048


def passes_between(start: int, stop: int) -> list[tuple[int, int]]:
    """Short enough that a long prompt needs no more memory than its caller planned for."""
    return [(at, min(stop, at + _PASS_TOKENS)) for at in range(start, stop, _PASS_TOKENS)]


def compute(model: Any, inner: Any, input_ids: torch.Tensor, past: Any, **inputs: Any) -> Any:
    """Adds tokens to a cache, and returns the logits of the last."""
    input_ids = input_ids.to(inner.device)
    options: dict[str, Any] = {"logits_to_keep": 1} if inner._supports_logits_to_keep() else {}
    if takes_positions(inner):
        positions = length_of(past) + torch.arange(input_ids.shape[1], device=inner.device)
        options["position_ids"] = positions.expand_as(input_ids)
    options |= {
        name: each if each is None else each.to(inner.device) for name, each in inputs.items()
    }
    with torch.no_grad():
        output = model(input_ids=input_ids, cache=past, use_cache=True, **options)
    return output[0][:, -1]


def compute_to(model: Any, inner: Any, input_ids: Any, past: Any, column: int, mask: Any) -> None:
    """Extends the cache of some prompts to `column`, with the positions that generate gives."""
    for start, stop in passes_between(length_of(past), column):
        inputs = {} if mask is None else {"attention_mask": mask[:, :stop]}
        if inputs and takes_positions(inner):
            inputs["position_ids"] = (mask.long().cumsum(-1) - 1).clamp(0)[:, start:stop]
        compute(model, inner, input_ids[:, start:stop], past, **inputs)
