"""Deciding whether a cache holds the result of successful forward passes, and so may be shared."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from kvferry.engines.transformers.contents import contents_of, cut, tensors_of
from kvferry.engines.transformers.saving import Keepsakes
from kvferry.engines.transformers.windows import excerpts_of

_ATTRIBUTE = "_kvferry_forward_log"
_LOGITS_NDIM = 3


class _ForwardLog:
    """The outcome of the forward passes that have extended one cache."""

    def __init__(self) -> None:
        # Counted, since torch runs no hook after a KeyboardInterrupt.
        self.unfinished_count = 0
        # NaN once any was. It stays on the device, so that no pass waits for a GPU.
        self.max_logit: torch.Tensor | None = None

    def record_logits(self, logits: torch.Tensor) -> None:
        """Record the logits of each row's last token."""
        maximum = logits.detach()[:, -1:].amax()
        if self.max_logit is not None:
            maximum = torch.maximum(maximum, self.max_logit)
        self.max_logit = maximum


def attach_forward_log(past: Any) -> None:
    """Have the hooks of `install_forward_hooks` record the passes that are given `past`."""
    setattr(past, _ATTRIBUTE, _ForwardLog())


def install_forward_hooks(model: Any, inner: Any) -> Callable[[], None]:
    """Hook the model and its wrapper, and return a function that removes the hooks.

    Both are needed: a wrapper's `generate` calls only `inner`, and PEFT's forward skips its hooks.
    """
    handles = []
    for module in {model, inner}:
        handles.append(module.register_forward_pre_hook(_record_start, with_kwargs=True))
        handles.append(module.register_forward_hook(_record_end, with_kwargs=True))

    def remove_hooks() -> None:
        for handle in handles:
            handle.remove()

    return remove_hooks


def _record_start(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if log := _find_forward_log(args, kwargs):
        log.unfinished_count += 1


def _record_end(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    log = _find_forward_log(args, kwargs)
    if log is None:
        return
    logits = _find_logits(output)
    if logits is not None:
        log.record_logits(logits)
    log.unfinished_count -= 1


def _find_forward_log(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ForwardLog | None:
    if torch.compiler.is_compiling():  # the wrapper's hooks run outside the graph
        return None
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            return getattr(value, _ATTRIBUTE, None)
    return None


def _find_logits(output: Any) -> torch.Tensor | None:
    """Return the logits in a ModelOutput, or in a tuple, where a loss may precede them."""
    candidates = output[:2] if isinstance(output, tuple) else [getattr(output, "logits", None)]
    for value in candidates:
        if isinstance(value, torch.Tensor) and value.ndim == _LOGITS_NDIM and value.numel():
            return value
    return None


def find_invalid_reason(past: Any, kept: Keepsakes) -> str | None:
    """Return why `past` must be neither saved nor handed off, or None if it may be.

    A cache without a forward log is judged by its tensors alone.
    """
    log = getattr(past, _ATTRIBUTE, None) or _ForwardLog()
    if log.unfinished_count > 0 or _has_uneven_layers(past):
        return "a forward pass on it raised or was interrupted"
    if log.max_logit is not None and not log.max_logit.isfinite():
        return "a forward pass on it gave NaN or infinite logits"
    if not _are_finite(_iterate_computed_tensors(past, kept)):
        return "it holds NaN or infinite values"
    return None


def _has_uneven_layers(past: Any) -> bool:
    contents = contents_of(past)
    layers_with_state = {layer_index for layer_index, _, _ in contents.states}
    lengths = {
        int(layer.get_seq_length())
        for layer_index, layer in enumerate(past.layers)
        if isinstance(layer, DynamicLayer) or layer_index in layers_with_state
    }
    return len(lengths) > 1


def _iterate_computed_tensors(past: Any, kept: Keepsakes) -> Iterator[torch.Tensor]:
    """Yield all that a save may read, except the loaded columns of the full layers."""
    if not past.get_seq_length():
        return
    contents = contents_of(past)
    yield from tensors_of(cut(contents.full, None, kept.loaded_columns))
    for layer_index in contents.windows:
        for _, pair in excerpts_of(past.layers[layer_index]):
            yield from pair
    yield from contents.states.values()
    for _, states in kept.states:
        yield from states.values()


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Reduce each tensor to its extremes, which needs no copy and one wait for the device."""
    extremes = [
        reduce(tensor.detach())
        for tensor in tensors
        if tensor.numel()
        for reduce in (torch.amin, torch.amax)
    ]
    return not extremes or bool(torch.stack(extremes).isfinite().all())
