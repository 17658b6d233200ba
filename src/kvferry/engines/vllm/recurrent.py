"""What lies inside a page of recurrent state: a convolution's inputs, then the state by head."""

import math
from typing import Any

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvferry.engines.vllm.views import Layer, View, whole_pages

# Layers that have only channels are cut into this many heads, so that any usual TP size fits.
_CHANNEL_HEADS = 64
_AXES = "block head dim dim"


def state_views(layer: Layer, spec: Any, tensor: Any, ranks: int) -> list[View]:
    kind, states = spec.mamba_type.name, _states(spec, tensor)
    if spec.tp_replicated:
        return [whole_pages(tensor, f"{kind} {spec.shapes} {spec.dtypes}", None)]
    axis = 1 if is_conv_state_dim_first() else 2
    form, conv = f"{kind} with channels on axis {axis}", states[0]

    def by_head(channels: Any, heads: int) -> Any:
        return channels.unflatten(axis, (heads, -1)).movedim(axis, 1)

    if kind in ("MAMBA2", "GDN_ATTN") and len(states) == 2:
        heads, head_size, state_size = states[1].shape[1:]
        own, shared = heads * head_size, (conv.shape[axis] - heads * head_size) // 2
        if kind == "MAMBA2":
            x, b, c = conv.split([own, shared, shared], axis)
        else:
            b, c, x = conv.split([shared, shared, own], axis)
        groups = [by_head(each, shared // state_size) for each in (b, c)]
        return [
            View([by_head(x, heads), states[1]], _AXES, f"heads of {form}", 1),
            View(groups, _AXES, f"groups of {form}", layer.head_replicas),
        ]
    if (kind, len(states)) in (("MAMBA1", 2), ("SHORT_CONV", 1)):
        heads, rest = divmod(math.gcd(conv.shape[axis] * ranks, _CHANNEL_HEADS), ranks)
        if not rest:
            others = [state.unflatten(1, (heads, -1)) for state in states[1:]]
            return [View([by_head(conv, heads), *others], _AXES, form, 1)]
    if kind == "LINEAR" and len(states) == 1:
        return [View(states, _AXES, kind, 1)]
    return [whole_pages(tensor, f"{form} {spec.shapes} {spec.dtypes}", 1)]


def _states(spec: Any, tensor: Any) -> list[Any]:
    shapes = list(zip(spec.shapes, spec.dtypes, strict=True))
    raw = tensor.squeeze((1, 2)).split(
        [math.prod(shape) * kind.itemsize for shape, kind in shapes], 1
    )
    return [
        each.view(kind).unflatten(1, shape) for each, (shape, kind) in zip(raw, shapes, strict=True)
    ]
