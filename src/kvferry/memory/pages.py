"""Pages: real memory together with its layout."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvferry.errors import LayoutError, ReadOnlyError
from kvferry.kv.layout import MAX_PLANES, Cell, Layout, Plane, Shard
from kvferry.memory.buffers import Buffer, as_buffer
from kvferry.memory.sites import Site, site_of
from kvferry.native.jit import Ints

_OUTER_AXES = ("block", "head", "token")


@dataclass(frozen=True, eq=False)
class Pages:
    layout: Layout
    bases: Ints  # the address of each plane's first cell
    buffers: Sequence[Buffer]
    writable: bool
    site: Site


def require_writable(writable: bool) -> None:
    if not writable:
        raise ReadOnlyError(
            "The target is read-only, or a view whose elements overlap. Use writable memory."
        )


def as_pages(memory: Any) -> Pages:
    """Pages as they are, or an array or tensor whose axis 0 is the block."""
    if isinstance(memory, Pages):
        return memory
    buffer = as_buffer(memory)
    if buffer.view.ndim == 0:
        raise LayoutError("A scalar has no blocks. Pass an array whose axis 0 is the block.")
    return _describe([(0, buffer)], ["block", *["dim"] * (buffer.view.ndim - 1)], 0, "")


def paged_kv(
    layers: Sequence[Any] | Mapping[int, Any], axes: str, *, first_head: int = 0, encoding: str = ""
) -> Pages:
    """Describes an engine's KV tensors, so that they can be copied to another arrangement.

    `layers` holds a (keys, values) pair or one tensor for each layer; a mapping gives their
    global numbers. `axes` names each tensor's axes, as in "block head token dim". Without `head`
    every rank holds the same data, as in MLA. Without `token` a block moves only whole, and
    `encoding` should name its inside.
    """
    names = axes.lower().replace(",", " ").split()
    counts = [names.count(name) for name in _OUTER_AXES]
    if not set(names) <= {*_OUTER_AXES, "dim"} or counts[0] != 1 or max(counts) > 1:
        raise LayoutError(
            f"Bad axes {axes!r}. Name 'block' once, 'head' and 'token' at most once, "
            "and call every other axis 'dim'."
        )
    numbered = sorted(layers.items()) if isinstance(layers, Mapping) else enumerate(layers)
    described = (
        (operator.index(layer), as_buffer(tensor))
        for layer, tensors in numbered
        for tensor in (tensors if isinstance(tensors, tuple | list) else [tensors])
    )
    planes = list(itertools.islice(described, MAX_PLANES + 1))
    if not 0 < len(planes) <= MAX_PLANES or min(first_head, planes[0][0]) < 0:
        raise LayoutError(f"Pass 1 to {MAX_PLANES} tensors, and number layers and heads from 0.")
    return _describe(planes, names, operator.index(first_head), encoding)


def _describe(
    buffers: list[tuple[int, Buffer]], axes: list[str], first_head: int, encoding: str
) -> Pages:
    inner = [axis for axis, name in enumerate(axes) if name == "dim"]
    outer = [axes.index(name) if name in axes else len(axes) for name in _OUTER_AXES]
    planes, sizes = [], set()
    for layer, (view, dtype, _) in buffers:
        if view.ndim != len(axes):
            raise LayoutError(
                f"Layer {layer} has the shape {list(view.shape)}, which is not {' '.join(axes)!r}."
            )
        shape, strides = (*view.shape, 1), (*view.strides, 0)  # the extra axis is the absent one
        cell = Cell(dtype, view.itemsize, tuple([shape[axis] for axis in inner]))
        cell_strides = tuple([strides[axis] for axis in inner])
        planes.append(Plane(layer, cell, cell_strides, *[strides[axis] for axis in outer]))
        sizes.add(tuple([shape[axis] for axis in outer]))
    (blocks, heads, block_tokens), *others = sorted(sizes)
    if others or not heads or not block_tokens:
        raise LayoutError(
            "Every tensor needs the same numbers of blocks, heads and tokens, with a head and a "
            f"token at least. These have {sorted(sizes)}."
        )
    bases = [buffer.address for _, buffer in buffers]
    layers = tuple(dict.fromkeys(plane.layer for plane in planes))
    packed = len(planes) > len(layers) and bases[1] - bases[0] == planes[0].cell.nbytes
    shard = Shard(layers, first_head, heads)
    return Pages(
        Layout(shard, tuple(planes), blocks, block_tokens, packed, encoding),
        np.array(bases, np.int64),
        [buffer for _, buffer in buffers],
        all(buffer.writable for _, buffer in buffers),
        site_of([buffer for _, buffer in buffers]),
    )
