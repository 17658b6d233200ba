"""The tensors inside a transformers Cache, by how much of the past their layers read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from kvferry.engines.transformers.windows import Pair, WindowLayer
from kvferry.errors import LayoutError

Layers = dict[int, Pair]  # by the layer's number
States = dict[tuple[int, str, int], torch.Tensor]  # by layer, kind and number; axis 0 is the row

_STATE_KINDS = "conv_states", "recurrent_states"


class Contents(NamedTuple):
    """`full` starts at the first column, and `windows` ends at the last."""

    full: Layers
    windows: Layers
    states: States

    def tensors(self) -> list[torch.Tensor]:
        return [*tensors_of(self.full), *tensors_of(self.windows), *self.states.values()]


def tensors_of(layers: Layers) -> list[torch.Tensor]:
    return [tensor for pair in layers.values() for tensor in pair]


def cut(layers: Layers, row: int | None, start: int, stop: int | None = None) -> Layers:
    """Views of some columns, in one row or in all."""
    rows = slice(None) if row is None else slice(row, row + 1)
    return {
        at: (keys[rows, :, start:stop], values[rows, :, start:stop])
        for at, (keys, values) in layers.items()
    }


def row_of(states: States, row: int) -> States:
    return {name: tensor[row : row + 1] for name, tensor in states.items()}


def length_of(past: Any) -> int:
    return int(past.get_seq_length())  # a recurrent layer counts in a tensor


def contents_of(past: Any) -> Contents:
    contents = Contents({}, {}, {})
    for at, layer in enumerate(past.layers):
        if isinstance(layer, DynamicLayer):
            layers = contents.windows if layer.is_sliding else contents.full
            layers[at] = layer.keys, layer.values  # type: ignore[assignment]
        for kind in _STATE_KINDS if isinstance(layer, LinearAttentionLayer) else ():
            held = getattr(layer, kind).items()
            contents.states.update({(at, kind, n): state for n, state in held if state is not None})
    return contents


def new_cache(config: Any) -> DynamicCache:
    past = DynamicCache(config=config)
    for at, layer in enumerate(past.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            past.layers[at] = WindowLayer(layer.sliding_window)
    return past


def check_kind(past: Any, config: Any) -> None:
    """Raises unless `past` has the layers that this model's cache does."""
    plain, ours, found = (
        [type(layer) for layer in getattr(cache, "layers", ())]
        for cache in (DynamicCache(config=config), new_cache(config), past)
    )
    if type(past) is not DynamicCache or found not in ([], plain, ours):
        raise LayoutError(
            f"Cannot save a {type(past).__name__} of this kind. Pass the cache that load returned."
        )


def fill(past: Any, contents: Contents, columns: int) -> None:
    """Makes `past` a cache of `columns` columns. It views the KV, which `update` would copy."""
    show(past, cut(contents.full, None, 0, columns) | contents.windows)
    for layer in past.layers:
        if isinstance(layer, WindowLayer):
            layer.cumulative_length = columns
    for (at, kind, number), state in contents.states.items():
        layer = past.layers[at]
        layer.lazy_initialization(**{kind: state}, state_idx=number)
        getattr(layer, kind)[number].copy_(state)
        layer.has_previous_state[number] = True
        layer.cumulative_length_linear.fill_(columns)


def show(past: Any, layers: Mapping[int, Pair]) -> None:
    for at, pair in layers.items():
        layer = past.layers[at]
        layer.lazy_initialization(*pair)
        layer.keys, layer.values = pair
