"""Runs a model on a few tokens, to learn what it caches and to check that this is all it needs."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from kvferry.engines.transformers.contents import (
    Contents,
    contents_of,
    length_of,
    new_cache,
    tensors_of,
)
from kvferry.engines.transformers.passes import compute
from kvferry.engines.transformers.support import context_tokens, refuse, takes_positions
from kvferry.engines.transformers.tensors import CacheShape

_TOKENS = torch.tensor([[5, 6, 7], [5, 6, 8]])
_LOUD_VALUE = 1e3


@dataclass
class Probe:
    model: Any
    inner: Any

    def sample(self) -> Contents:
        past = self._run(_TOKENS)[1]
        sample = contents_of(past)
        if all(tensor is None for tensor in sample.tensors()):
            refuse("it does not keep its past in the cache that it is given")
        for layers in sample.full, sample.windows:
            tensors = tensors_of(layers)
            if any(tensor is None or tensor.shape[::2] != _TOKENS.shape for tensor in tensors):
                refuse("its layers do not each keep one key and one value for every token")
            if len({tensor.shape[1] for tensor in tensors}) > 1:
                refuse("its layers have different numbers of KV heads")
        if len({tensor.device for tensor in sample.tensors()}) > 1:
            refuse("its layers are on several devices")
        if length_of(past) != _TOKENS.shape[1]:
            refuse(f"its cache holds {length_of(past)} tokens after a pass of {_TOKENS.shape[1]}")
        return sample

    def check(self, shape: CacheShape, sample: Contents) -> None:
        logits, _ = self._run(_TOKENS)
        layers = sample.full | sample.windows
        if layers and not _agree(*layers[max(layers)][1][:, :, :-1]):  # only the last tokens differ
            refuse("a token's keys depend on the tokens after it")
        if takes_positions(self.inner) and not _agree(
            logits, self._run(_TOKENS, position_ids=None)[0]
        ):
            refuse("its forward pass does not count positions from 0, as generate does")
        if shape.state or shape.window:
            self._check_continuing(shape, sample)
        if shape.window and shape.window.reach < (context_tokens(self.inner.config) or math.inf):
            self._check_window(shape, shape.window.reach)

    def needs_positions(self, shape: CacheShape, sample: Contents) -> bool:
        """Whether its forward pass counts from 0 again after a cache, unless it is told not to."""
        if not takes_positions(self.inner):
            return False
        told = self._continue(shape, sample, _TOKENS)
        return not torch.equal(told, self._continue(shape, sample, _TOKENS, position_ids=None))

    def ignores_padding(self) -> bool:
        """Whether a left-padded row computes what it would alone."""
        if not takes_positions(self.inner):
            return False
        mask = torch.nn.functional.pad(torch.ones_like(_TOKENS), (2, 0))
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(0)}
        padded = torch.nn.functional.pad(_TOKENS, (2, 0), value=9)
        return _agree(self._run(_TOKENS)[0], self._run(padded, **inputs)[0])

    def _check_continuing(self, shape: CacheShape, sample: Contents) -> None:
        # Rounding in a narrow dtype could hide this from the test of agreement below.
        loud = {
            name: state + _LOUD_VALUE * ("recurrent_states" in name)
            for name, state in sample.states.items()
        }
        one, many = (
            torch.equal(
                *(
                    self._continue(shape, each, more)
                    for each in (sample, sample._replace(states=loud))
                )
            )
            for more in (_TOKENS[:, :1], _TOKENS)
        )
        if many and not one:
            refuse("it ignores its recurrent state when it is given several tokens at once")
        for more in _TOKENS[:, :1], _TOKENS:  # models have one path for a token, and one for many
            whole = self._run(torch.cat([_TOKENS, more], dim=1))[0]
            if not _agree(whole, self._continue(shape, sample, more)):
                refuse("it does not continue from its cache as it would have from the start")

    def _continue(
        self, shape: CacheShape, sample: Contents, ids: torch.Tensor, **inputs: Any
    ) -> torch.Tensor:
        return self._run(ids, shape.cache_of(sample, _TOKENS.shape[1]), **inputs)[0]

    def _check_window(self, shape: CacheShape, reach: int) -> None:
        """Some models drop old tokens from the cache, yet read them within one long pass."""
        if shape.state:  # the test masks a token, which recurrent layers need not honour
            return
        mask = _TOKENS.new_ones(1, reach + 1)
        mask[0, -2] = 0  # the only token that may read the first
        logits = []
        for value in 0, _LOUD_VALUE:
            contents = Contents(shape.new_full(1, reach - 1), shape.new_windows(1, reach - 1), {})
            for tensor in contents.tensors():
                tensor.zero_()
            for _, values in contents.windows.values():
                values[:, :, 0] = value
            past = shape.cache_of(contents, reach - 1)
            logits.append(self._run(_TOKENS[:1, :2], past, attention_mask=mask)[0])
        if not _agree(*logits):
            refuse("its attention reaches past the sliding window that its cache keeps")

    def _run(self, ids: torch.Tensor, past: Any = None, **inputs: Any) -> tuple[torch.Tensor, Any]:
        past = new_cache(self.inner.config) if past is None else past
        with torch.random.fork_rng(devices=[]):
            return compute(self.model, self.inner, ids, past, **inputs), past


def _agree(one: torch.Tensor, other: torch.Tensor) -> bool:
    rounding = max(8 * torch.finfo(one.dtype).eps, 1e-4)
    return bool((one.double() - other.double()).abs().max() <= rounding * one.abs().max())
