"""An offer's lease, and the requests that only its agent answers."""

import hmac
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from kvferry.errors import BlockError, ProtocolError, TicketError
from kvferry.native.jit import Ints
from kvferry.transfer.leases import Lease, Outcome
from kvferry.transfer.protocol import Await, Claim, Grant, Ready, Working
from kvferry.transfer.readiness import Readiness
from kvferry.transfer.region import Encoded, Region
from kvferry.transfer.server import Connection
from kvferry.transfer.wire_arrays import ints_from


@dataclass(eq=False, kw_only=True)
class OfferLease(Lease):
    subject: bytes
    description: Encoded
    blocks: bytes
    tokens: int
    readiness: Readiness | None  # None if all was ready from the start


def subject_digest(subject: bytes | str) -> bytes:
    data = subject.encode() if isinstance(subject, str) else subject
    return blake3(data).digest() if data else b""


def grant(connection: Connection, claim: Claim) -> Grant:
    lease = connection.leases.renew(claim.lease)
    if not isinstance(lease, OfferLease) or not hmac.compare_digest(lease.subject, claim.subject):
        raise TicketError(
            "The ticket was made for another subject, such as another prompt, model or salt. "
            "Pull it with the one that it was offered under."
        )
    connection.use(lease.id)
    local, remote = lease.description
    ready = lease.readiness.count() if lease.readiness else None
    region = local if connection.channel.is_local else remote
    return Grant(region, lease.blocks, lease.tokens, ready)


def await_layers(connection: Connection, request: Await) -> Ready:
    leases, lease = connection.leases, connection.lease
    if not (isinstance(lease, OfferLease) and lease.id == request.lease and lease.readiness):
        raise ProtocolError("This connection has claimed no offer with layers to come.")

    def meanwhile(waited_s: float) -> None:
        if waited_s > lease.ttl_s:
            leases.end(lease.id, Outcome.EXPIRED)
        leases.renew(lease.id)
        connection.channel.send(Working())

    layers = lease.readiness.await_more(request.ready_layers, meanwhile)
    leases.renew(lease.id)  # which confirms what the reader has copied so far
    return Ready(layers)


def require_apart(lease: Lease, region: Region, targets: Ints) -> None:
    """For an agent that pulls its own offer."""
    if (
        isinstance(lease, OfferLease)
        and lease.description is region.description
        and np.isin(targets, ints_from(lease.blocks)).any()
    ):
        raise BlockError("A pull cannot write to the blocks that it reads. Name other blocks.")
