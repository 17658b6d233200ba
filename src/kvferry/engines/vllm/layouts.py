"""From vLLM's cache groups and tensors to parts and pages."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec

from kvferry.engines.vllm.attention import attention_view
from kvferry.engines.vllm.groups import retention_of, spec_of
from kvferry.engines.vllm.recurrent import state_views
from kvferry.engines.vllm.views import Layer, View
from kvferry.kv.keys import BLOCK_TOKENS
from kvferry.kv.shape import Part, Shape, cell_name
from kvferry.memory.pages import Pages, paged_kv


def describe_rank(
    config: Any, tensors: Mapping[str, Any], layers: Mapping[str, Layer], rank: int, ranks: int
) -> list[tuple[Part, Pages]]:
    """`layers` has those that own a cache. `rank` and `ranks` count within one pipeline stage."""
    alike: dict[tuple[Any, ...], dict[int, View]] = {}
    for number, group in enumerate(config.kv_cache_groups):
        for name in filter(layers.__contains__, group.layer_names):
            (family, index), retention = _numbered(name), retention_of(group, name)
            spec, layer, tensor = spec_of(group, name), layers[name], tensors[name]
            if isinstance(spec, MambaSpec):
                views = state_views(layer, spec, tensor, ranks)
            else:
                views = [attention_view(layer, spec, tensor)]
            for view in views:
                view = view._replace(form=f"{view.form} {layer.variant}".strip())
                cells = tuple((each.shape, each.dtype) for each in view.tensors)
                kind = number, family, retention, cells, view.form, view.replicas
                alike.setdefault(kind, {})[index] = view
    return [_part(config, kind, views, rank, ranks) for kind, views in alike.items()]


def _part(
    config: Any, kind: tuple[Any, ...], views: dict[int, View], rank: int, ranks: int
) -> tuple[Part, Pages]:
    group, family, retention, *_ = kind
    view = next(iter(views.values()))
    page_count, heads = view.tensors[0].shape[:2]
    replicas = view.replicas or ranks
    tensors = {index: each.tensors for index, each in views.items()}
    pages = paged_kv(tensors, view.axes, first_head=rank // replicas * heads, encoding=view.form)
    block_pages = page_count // config.num_blocks
    cell_tokens = retention.block_tokens // block_pages // pages.layout.block_tokens
    reach = f" of {retention.reach}" if retention.reach else ""
    name = (
        f"{family} ({retention.kind}{reach}): "
        f"{ranks // replicas * heads} x {cell_name(pages.layout)}"
    )
    return Part(name, pages.layout.shard, group, cell_tokens, block_pages), pages


def _numbered(name: str) -> tuple[str, int]:
    """A layer's name without its number, and that number, which is the same on every stage."""
    found = re.search(r"(?<![^.])\d+(?![^.])", name)
    return (f"{name[: found.start()]}*{name[found.end() :]}", int(found[0])) if found else (name, 0)


def describe_engine(config: Any, ranks: Sequence[tuple[Part, ...]]) -> Shape:
    groups = []
    for number, group in enumerate(config.kv_cache_groups):
        cells = {part.cell_tokens for parts in ranks for part in parts if part.group == number}
        least = math.gcd(BLOCK_TOKENS, retention_of(group).block_tokens) if 1 in cells else 1
        groups.append(retention_of(group, row_tokens=math.lcm(least, *cells)))
    return Shape(tuple(groups), tuple(ranks))
