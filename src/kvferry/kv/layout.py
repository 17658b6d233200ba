"""Layouts: which layers and heads a holder has, and how they are arranged in its memory."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
import numpy as np

from kvferry.errors import LayoutError

MAX_PLANES = 4096

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 48)]
Stride = Annotated[int, msgspec.Meta(ge=-(1 << 48), le=1 << 48)]


class Cell(msgspec.Struct, frozen=True, array_like=True):
    """What one head holds for one token. A copy never splits or converts it."""

    dtype: str
    item_bytes: Positive
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Plane(msgspec.Struct, frozen=True, array_like=True):
    """One tensor of one layer, such as its keys. Strides are in bytes."""

    layer: Count
    cell: Cell
    cell_strides: Annotated[tuple[Stride, ...], msgspec.Meta(max_length=64)]
    block_stride: Stride
    head_stride: Stride
    token_stride: Stride


class Shard(msgspec.Struct, frozen=True):
    """Some of a model's layers and KV heads, by their global numbers."""

    layers: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1, max_length=MAX_PLANES)]
    first_head: Count
    heads: Positive

    def __post_init__(self) -> None:
        numbers = (*self.layers, self.first_head, self.heads - 1)
        is_plain = isinstance(self.layers, tuple) and all(type(each) is int for each in numbers)
        if not is_plain or not self.layers or min(numbers) < 0:
            raise LayoutError("Give a shard a tuple of layer numbers, and at least one head.")

    @property
    def head_range(self) -> range:
        return range(self.first_head, self.first_head + self.heads)

    def __str__(self) -> str:
        low, high = min(self.layers), max(self.layers)
        layers = f"{low} to {high}" if len(self.layers) == high - low + 1 else list(self.layers)
        return f"layers {layers}, heads {self.first_head} to {self.head_range[-1]}"


class Layout(msgspec.Struct, frozen=True, cache_hash=True):
    """A pool of blocks. A plain array is one plane with one head and one token a block."""

    shard: Shard
    # The same number for each layer, in the order of `shard.layers`.
    planes: Annotated[tuple[Plane, ...], msgspec.Meta(min_length=1, max_length=MAX_PLANES)]
    blocks: Count
    block_tokens: Positive
    packed: bool  # a token's key and value lie side by side
    encoding: str  # names what the strides cannot show about a cell's inside

    def __post_init__(self) -> None:
        layers = self.shard.layers
        expected = [layer for layer in sorted(set(layers)) for _ in range(self.layer_planes)]
        if list(layers) != sorted(layers) or [plane.layer for plane in self.planes] != expected:
            raise LayoutError("Give every layer the same number of tensors, in layer order.")
        if any(len(plane.cell.shape) != len(plane.cell_strides) for plane in self.planes):
            raise LayoutError("A cell needs one stride for each of its axes.")

    @property
    def layer_planes(self) -> int:
        return len(self.planes) // len(self.shard.layers)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def plane_indices(self, shard: Shard) -> list[int]:
        """The planes of `shard`, all of which this layout must hold."""
        held, wanted = self.shard, set(shard.layers)
        has_heads = (
            held.first_head <= shard.first_head <= shard.head_range[-1] < (held.head_range.stop)
        )
        if not has_heads or not wanted <= set(held.layers):
            raise LayoutError(
                f"The copy needs {shard}, but one side holds {held}. To gather from several "
                "holders, pull each with the shard= that kvferry.kv.divide gives it."
            )
        return [index for index, plane in enumerate(self.planes) if plane.layer in wanted]

    def cells(self, shard: Shard) -> list[Cell]:
        return [self.planes[index].cell for index in self.plane_indices(shard)]

    @property
    def token_bytes(self) -> int:
        return self.shard.heads * sum(plane.cell.nbytes for plane in self.planes)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise LayoutError(f"These bytes are not from Layout.to_bytes: {error}") from None


def divide(target: Shard, holders: Sequence[Shard], receiver: int = 0) -> list[Shard | None]:
    """What to take from each holder so that all of `target` arrives exactly once.

    A holder that adds nothing gets None. Receivers with different numbers prefer different
    replicas, which spreads the load.
    """
    layers, heads = np.array(target.layers), np.array(target.head_range)
    lacking = np.ones((len(layers), len(heads)), bool)
    shares: list[Shard | None] = [None] * len(holders)
    for index in np.roll(np.arange(len(holders)), -receiver).tolist():
        holder = holders[index]
        held = np.outer(np.isin(layers, holder.layers), np.isin(heads, holder.head_range))
        share = held & lacking
        if not share.any():
            continue
        its_layers, its_heads = layers[share.any(axis=1)], heads[share.any(axis=0)]
        head_count = int(its_heads[-1] - its_heads[0]) + 1
        if share.sum() != len(its_layers) * head_count:
            raise LayoutError(
                f"The holder of {holder} partly overlaps another. Pass the ranks of one engine."
            )
        shares[index] = Shard(tuple(its_layers.tolist()), int(its_heads[0]), head_count)
        lacking &= ~share
    if lacking.any():
        layer, head = np.argwhere(lacking)[0]
        raise LayoutError(
            f"No holder has layer {layers[layer]}, head {heads[head]}. Pass every rank's shard."
        )
    return shares
