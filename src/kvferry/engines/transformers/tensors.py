"""Between a model's cache tensors and pages. One row of a batch is one block of all its tokens."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from kvferry.cache.prefix import Prefix, Stretch
from kvferry.engines.transformers.contents import (
    Contents,
    Layers,
    States,
    cut,
    fill,
    new_cache,
    tensors_of,
)
from kvferry.engines.transformers.support import context_tokens
from kvferry.kv.keys import BLOCK_TOKENS, Chain
from kvferry.kv.resuming import Group, Replay
from kvferry.kv.shape import Part, Shape, cell_name
from kvferry.memory.landing import Landing
from kvferry.memory.pages import Pages, paged_kv

_ALIGNMENT_BYTES = 64


class CacheShape:
    """A model's cache groups. `sample` is what it put in its cache for a few tokens."""

    def __init__(self, config: Any, sample: Contents, *, is_bounded: bool) -> None:
        self._config, self._sample = config, sample
        empty: list[Any] = new_cache(config).layers
        self.window = (
            Group("window", empty[min(sample.windows)].sliding_window) if sample.windows else None
        )
        self.state = Group("state") if sample.states else None
        self.full = Group()
        pages = {self.full: _kv_pages(cut(sample.full, 0, 0) or _trail(1))}
        if self.window:
            pages[self.window] = _kv_pages(cut(sample.windows, 0, 0))
        if self.state:
            pages[self.state] = _state_pages(sample.states)
        self._parts = {group: _part(at, group, pages[group]) for at, group in enumerate(pages)}
        self.engine = Shape(tuple(pages), (tuple(self._parts.values()),))
        by_layer = dict.fromkeys(sample.windows, self.window)
        by_layer |= {at: self.state for at, _, _ in sample.states}
        self.replay = Replay(
            [by_layer.get(at) or self.full for at in range(len(empty))], is_bounded
        )
        tokens = context_tokens(config) or 0
        full = pages[self.full]
        self._landing = None if full.site else Landing(tokens * full.layout.token_bytes)

    def cache_of(self, contents: Contents | None = None, columns: int = 0) -> DynamicCache:
        past = new_cache(self._config)
        if contents and columns:
            fill(past, contents, columns)
        return past

    def new_full(self, rows: int, columns: int) -> Layers:
        """Uninitialized tensors in one allocation. On the host, it gets huge pages."""
        samples = tensors_of(self._sample.full)
        shapes = [(rows, tensor.shape[1], columns, tensor.shape[3]) for tensor in samples]
        tensors = self._allocate(samples, shapes)
        return {at: (next(tensors), next(tensors)) for at in self._sample.full}

    def new_windows(self, rows: int, columns: int) -> Layers:
        def like(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.new_empty(rows, tensor.shape[1], columns, tensor.shape[3])

        return {
            at: (like(keys), like(values)) for at, (keys, values) in self._sample.windows.items()
        }

    def new_states(self) -> States:
        return {
            name: like.new_empty(1, *like.shape[1:]) for name, like in self._sample.states.items()
        }

    def tokens_in(
        self, group: Group, layers: Layers, chain: Chain, start: int, stop: int
    ) -> Prefix:
        """From `start`, a block's edge, to `stop`. `layers` has one row, from `start` on."""
        stretch = Stretch(0, 0, stop - start, [0], chain.keys(stop, start))
        return Prefix(self._parts[group], group, _kv_pages(layers or _trail(stop)), stretch)

    def is_state(self, states: States) -> bool:
        """False also for a cache that records its past, and so holds more than a state."""
        ours, theirs = (
            {name: each.shape[1:] for name, each in one.items()}
            for one in (self._sample.states, states)
        )
        return bool(ours) and ours == theirs

    def state_in(self, states: States, chain: Chain, stop: int) -> Prefix:
        """The state of one row after `stop` tokens."""
        assert self.state
        stretch = Stretch(0, 0, BLOCK_TOKENS, [0], [chain.key(stop)])
        return Prefix(self._parts[self.state], self.state, _state_pages(states), stretch)

    def _allocate(
        self, samples: list[torch.Tensor], shapes: list[tuple[int, int, int, int]]
    ) -> Iterator[torch.Tensor]:
        sizes = [
            math.prod(shape) * like.itemsize for like, shape in zip(samples, shapes, strict=True)
        ]
        strides = [size + -size % _ALIGNMENT_BYTES for size in sizes]
        nbytes = sum(strides) + _ALIGNMENT_BYTES
        if self._landing:
            raw = torch.from_numpy(self._landing.take(nbytes))
        else:
            raw = samples[0].new_empty(nbytes, dtype=torch.uint8)
        start = -raw.data_ptr() % _ALIGNMENT_BYTES
        for sample, shape, size, stride in zip(samples, shapes, sizes, strides, strict=True):
            yield raw[start : start + size].view(sample.dtype).view(shape)
            start += stride


def whole_pages(contents: Contents) -> Pages:
    """One row's whole cache as one block, for a hand-off."""
    padded = [tensor[(..., *[None] * (5 - tensor.ndim))] for tensor in contents.tensors()]
    return paged_kv(padded, "block dim dim dim dim")


def _kv_pages(layers: Layers) -> Pages:
    return paged_kv(layers, "block head token dim")


def _state_pages(states: States) -> Pages:
    return paged_kv([tensor.reshape(len(tensor), -1) for tensor in states.values()], "block dim")


def _trail(tokens: int) -> Layers:
    """Stands in for the full layers of a model that has none, to show which prefixes were seen."""
    mark = torch.zeros(1, 1, tokens, 1, dtype=torch.uint8, device="cpu")
    return {0: (mark, mark)}


def _part(number: int, group: Group, pages: Pages) -> Part:
    name = f"{group.kind} {group.reach}: {cell_name(pages.layout)}"
    return Part(name, pages.layout.shard, number, BLOCK_TOKENS if group.kind == "state" else 1)
