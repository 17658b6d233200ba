"""Rebuilds one row's windows and states by computing some of its tokens again."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from kvferry.engines.transformers.contents import Contents, Layers, contents_of, cut, fill, show
from kvferry.engines.transformers.passes import compute, passes_between
from kvferry.engines.transformers.tensors import CacheShape
from kvferry.engines.transformers.windows import Pair
from kvferry.kv.resuming import Resume
from kvferry.native.jit import Ints


class _Enough(Exception):  # noqa: N818 - it ends a pass early, and is no error
    pass


class _ReplayCache(DynamicCache):
    """Full layers read the rows that were loaded, and drop what the model computes for them."""

    def __init__(self, layers: list[Any], stored: Layers) -> None:
        super().__init__()
        self.layers, self.layer_class_to_replicate = layers, None
        self._stored = stored
        self.last_layer: int | None = None  # a pass ends once this window layer has its KV

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Pair:
        if layer_idx in self._stored:
            stop = self.get_seq_length(layer_idx) + key_states.shape[2]
            views = cut({layer_idx: self._stored[layer_idx]}, None, 0, stop)
            show(self, views)
            return views[layer_idx]
        visible = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx == self.last_layer:
            raise _Enough
        return visible


@dataclass
class Replayer:
    model: Any
    inner: Any
    shape: CacheShape

    def replay(self, tokens: Ints, plan: Resume, loaded: Contents) -> Contents:
        """The contents after all of `tokens`, given the full layers and any snapshot of `plan`."""
        past = _ReplayCache(self.shape.cache_of().layers, loaded.full)
        if plan.replay_start:
            fill(past, loaded, plan.replay_start)
        ids = torch.from_numpy(tokens)[None]
        for start, stop, last_layer in self._passes(plan, len(tokens)):
            self._skip_to(past, loaded.full, start)
            past.last_layer = last_layer
            with contextlib.suppress(_Enough):
                compute(self.model, self.inner, ids[:, start:stop], past)
        _, windows, states = contents_of(past)
        # Earlier layers have seen more tokens, and a snapshot takes the same ones from each.
        shortest = min((keys.shape[2] for keys, _ in windows.values()), default=0)
        return Contents(loaded.full, cut(windows, None, -shortest), states)

    def _passes(self, plan: Resume, stop: int) -> list[tuple[int, int, int | None]]:
        """Earlier tokens reach fewer layers, which saves about half of the work."""
        if self.shape.state:
            return [(*edges, None) for edges in passes_between(plan.replay_start, stop)]
        replay = self.shape.replay
        windows = [at for at, group in enumerate(replay.layers) if group.kind == "window"]
        if plan.way == "bounded":
            return [(plan.replay_start, stop, windows[-1])]
        layer_starts = replay.layer_starts(stop)
        edges = [*(max(layer_starts[at], plan.replay_start) for at in windows), stop]
        return [each for each in zip(edges, edges[1:], windows, strict=False) if each[0] < each[1]]

    def _skip_to(self, past: Any, stored: Layers, start: int) -> None:
        """The layers that no pass has reached yet begin here."""
        if start:
            show(past, cut(stored, None, 0, start))
        for layer in past.layers:
            if getattr(layer, "is_sliding", False) and layer.cumulative_length < start:
                layer.reset()
                layer.cumulative_length = start
