"""What vLLM carries between the connector's scheduler side and its worker sides."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry.cache.jobs import Ending, Job
from kvferry.cache.manifest import Endpoint
from kvferry.kv.shape import Part, Shape

# The method that the connector adds to each worker, for vLLM's `collective_rpc`.
STOP_SAVES_METHOD = "kvferry_stop_saves"


@dataclass
class Welcome(KVConnectorHandshakeMetadata):
    """From each rank, once."""

    host: str
    endpoint: Endpoint
    parts: tuple[Part, ...]
    weights: bytes
    config: bytes
    kv_scales: dict[str, list[float]]  # by layer
    obstacle: str  # why nothing may be cached, if so


class Setup(msgspec.Struct, frozen=True):
    shape: Shape
    endpoints: tuple[Endpoint, ...]
    model: bytes  # names weights and configuration together
    store: str | None


class Adapter(NamedTuple):
    """A LoRA adapter, with the digest that the scheduler found in its folder."""

    number: int
    name: str
    path: str
    digest: bytes


class Order(NamedTuple):
    job: Job
    request_id: str
    adapter: Adapter | None


@dataclass
class Orders(KVConnectorMetadata):
    """To every rank, each step."""

    started: list[Order] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    setup: bytes = b""  # an encoded Setup, with the first jobs


@dataclass
class Results(KVConnectorWorkerMetadata):
    """From a rank, in any step in which it has news."""

    ended: list[Ending]
    obstacle: str = ""

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.ended + other.ended, self.obstacle or other.obstacle)
