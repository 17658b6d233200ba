"""The ticket for a hand-off between engines of any number of ranks.

The prefill engine must answer its request before its ranks can report, so it chooses their
leases itself: each is derived from one secret.
"""

import hmac
from typing import Annotated

import msgspec
from blake3 import blake3

from kvferry.cache.tilings import name_difference
from kvferry.errors import LayoutError, TicketError
from kvferry.kv.layout import Count, Shard
from kvferry.kv.shape import Part, Shape, shares_of
from kvferry.settings import KIB, Seconds, Tokens
from kvferry.transfer.protocol import Id
from kvferry.transfer.ticket import Addresses, Ticket, seal, unseal, write_ticket

MAX_MANIFEST_CHARS = 256 * KIB
MAX_SOURCES = 2048
MAX_HEADS = 4096
MAX_RANKS = 256
MAX_LAYERS_AND_HEADS = 1 << 17  # summed over the sources, since checking a ticket visits each

_PREFIX = "kvh1"
_Index = Annotated[int, msgspec.Meta(ge=0)]
_Limit = msgspec.Meta(max_length=MAX_SOURCES)


class Endpoint(msgspec.Struct, frozen=True, array_like=True):
    """Where one rank's agent can be reached."""

    addresses: Addresses
    boot: Id


class Source(msgspec.Struct, frozen=True, array_like=True):
    """One part on one rank. Its first three fields are positions in the manifest's lists."""

    endpoint: _Index
    name: _Index
    layers: _Index
    first_head: Count
    heads: Annotated[int, msgspec.Meta(ge=1, le=MAX_HEADS)]
    start: Count  # the first token that it holds


class Manifest(msgspec.Struct, frozen=True, array_like=True):
    secret: Id
    model: Id
    prompt: Id
    tokens: Count
    ttl_s: Seconds
    endpoints: Annotated[tuple[Endpoint, ...], msgspec.Meta(max_length=MAX_RANKS)]
    names: Annotated[tuple[str, ...], _Limit]
    layer_lists: Annotated[tuple[tuple[Count, ...], ...], _Limit]
    sources: Annotated[tuple[Source, ...], _Limit]  # rank by rank, and within one part by part

    def __post_init__(self) -> None:
        sizes = len(self.endpoints), len(self.names), len(self.layer_lists)
        for source in self.sources:
            if any(map(int.__ge__, (source.endpoint, source.name, source.layers), sizes)):
                raise ValueError("a source points outside the manifest")
        extents = (len(self.layer_lists[each.layers]) + each.heads for each in self.sources)
        if sum(extents) > MAX_LAYERS_AND_HEADS:
            raise ValueError("the sources name too many layers and heads")

    def ticket(self, number: int, secrets: Tokens) -> str:
        """The ticket for one source's offer."""
        addresses, boot = msgspec.structs.astuple(self.endpoints[self.sources[number].endpoint])
        return write_ticket(Ticket(addresses, boot, self.lease(number), self.ttl_s), secrets)

    def lease(self, number: int) -> bytes:
        return _derived(self.secret, b"lease %d" % number)

    def is_for(self, key: bytes) -> bool:
        return hmac.compare_digest(self.prompt, _derived(self.secret, key))

    def shares(self, part: Part, receiver: int) -> list[tuple[int, Shard]]:
        """The sources that `part` needs, by number, with what it takes from each."""
        fitting = [at for at, each in enumerate(self.sources) if self.names[each.name] == part.name]
        holders = tuple(
            Shard(self.layer_lists[source.layers], source.first_head, source.heads)
            for source in map(self.sources.__getitem__, fitting)
        )
        return [(fitting[at], share) for at, share in shares_of(part.shard, holders, receiver)]

    def check_fits(self, model: bytes, shape: Shape, start: int) -> None:
        """Raises, with the reason, unless an engine that has `start` tokens can take the rest."""
        if model != self.model:
            raise TicketError(
                "The prefill engine has other weights, model settings or another engine release. "
                "Serve the same model in the same way on both."
            )
        ours = {part.name: () for part in shape.parts()}
        if not ours.keys() <= set(self.names):
            raise LayoutError(name_difference(dict.fromkeys(self.names, ()), dict(ours)))
        for part in shape.parts():
            group = shape.groups[part.group]
            first = max(self.sources[number].start for number, _ in self.shares(part, 0))
            if group.kind != "state" and first > max(start, group.needed_from(self.tokens)):
                raise LayoutError(
                    f"The prefill engine kept too little of {part.name} to fill this engine's "
                    "larger blocks. Give both the same block size."
                )

    def write(self, secrets: Tokens) -> str:
        return seal(_PREFIX, self, secrets)


def new_manifest(
    shape: Shape,
    endpoints: tuple[Endpoint, ...],
    starts: dict[int, int],
    *,
    secret: bytes,
    model: bytes,
    key: bytes,
    tokens: int,
    ttl_s: float,
) -> Manifest:
    """`starts` has the first token that each cache group offers."""
    names: dict[str, int] = {}
    layer_lists: dict[tuple[int, ...], int] = {}
    sources = tuple(
        Source(
            rank,
            names.setdefault(part.name, len(names)),
            layer_lists.setdefault(part.shard.layers, len(layer_lists)),
            part.shard.first_head,
            part.shard.heads,
            starts[part.group],
        )
        for rank, parts in enumerate(shape.ranks)
        for part in parts
    )
    lists = endpoints, tuple(names), tuple(layer_lists), sources
    return Manifest(secret, model, _derived(secret, key), tokens, ttl_s, *lists)


def read_manifest(text: object, secrets: Tokens) -> Manifest:
    return unseal(_PREFIX, text, Manifest, secrets, MAX_MANIFEST_CHARS)


def _derived(secret: bytes, data: bytes) -> bytes:
    return blake3(secret + data, derive_key_context="kvferry 1 hand-off").digest(16)
