"""What a store is asked, and answers, as a node of a cluster."""

from typing import Annotated

import msgspec

from kvferry.settings import Replicas
from kvferry.store.messages import Namespace
from kvferry.transfer.protocol import Count, Id, Message


class Card(msgspec.Struct, frozen=True):
    """All that placement needs to know of a node."""

    id: Id  # outlives a restart
    capacity_bytes: Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]
    replicas: Replicas


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """One clear. It stands also for the same origin's earlier clears of that namespace."""

    origin: Id  # one run of the node that numbered it
    serial: Count
    namespace: Namespace | None  # None for all


class Meet(Message, frozen=True):
    cluster: str
    marks: tuple[Mark, ...] = ()


class Met(Message, frozen=True):
    card: Card
    marks: tuple[Mark, ...]
    removed: Count  # entries, by the marks that were new to it
    origin: Id
    serial: Count  # never given twice, so the caller may number a clear with it
