"""How an engine's KV cache is divided among cache groups and ranks."""

import functools
from collections.abc import Sequence

import msgspec
from blake3 import blake3

from kvferry.kv.layout import Layout, Shard, divide
from kvferry.kv.resuming import Group

Tiling = tuple[Shard, ...]  # the different shards that one engine's ranks hold of a part


class Part(msgspec.Struct, frozen=True, cache_hash=True):
    """What one rank holds of one kind of KV.

    Parts of one name, on any rank of any engine, differ only in their layers and heads.
    """

    name: str
    shard: Shard
    group: int = 0
    cell_tokens: int = 1  # above 1 if a page cannot be cut between tokens
    block_pages: int = 1  # above 1 if the engine's kernels split each of its blocks

    def piece_keys(self, keys: Sequence[bytes], group: Group, shard: Shard) -> list[bytes]:
        """The store keys under which the holder of `shard` keeps these rows."""
        piece = self.name, shard, group.row_tokens // self.cell_tokens
        suffix = blake3(msgspec.msgpack.encode(piece)).digest(16)
        return [key + suffix for key in keys]


class Shape(msgspec.Struct, frozen=True):
    groups: tuple[Group, ...]
    ranks: tuple[tuple[Part, ...], ...]

    def parts(self) -> list[Part]:
        """Replicas count once."""
        return list(dict.fromkeys(part for rank in self.ranks for part in rank))

    def stored_parts(self) -> list[Part]:
        return [part for part in self.parts() if self.groups[part.group].is_stored]

    def tilings(self) -> dict[str, Tiling]:
        tilings: dict[str, Tiling] = {}
        for part in self.stored_parts():
            tilings[part.name] = (*tilings.get(part.name, ()), part.shard)
        return tilings

    def replicas(self, part: Part) -> list[int]:
        return [rank for rank, parts in enumerate(self.ranks) if part in parts]


def cell_name(layout: Layout) -> str:
    """Names all that must agree for one layout's cells to be copied into another's."""
    size = layout.layer_planes
    cells = [str(plane.cell) for plane in layout.planes]
    layers = [" + ".join(cells[at : at + size]) for at in range(0, len(cells), size)]
    listed = layers[0] if len(set(layers)) == 1 else ", ".join(layers)
    return f"{listed} as {layout.encoding}" if layout.encoding else listed


@functools.lru_cache(maxsize=1024)
def shares_of(target: Shard, holders: Tiling, receiver: int = 0) -> list[tuple[int, Shard]]:
    """The holders that `target` needs, by position, with what it takes from each."""
    return [(at, share) for at, share in enumerate(divide(target, holders, receiver)) if share]
