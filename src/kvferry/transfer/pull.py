"""One pull: which part of an offer it takes, and the steps that bring it here."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from kvferry.errors import BlockError, LeaseEndedError, PeerError, PeerTimeoutError
from kvferry.kv.layout import Shard
from kvferry.kv.plan import Placement, Stream, check_compatible, locate, place, stream_from
from kvferry.kv.spans import total_bytes
from kvferry.memory.pages import Pages
from kvferry.memory.sites import Located, await_work
from kvferry.native.jit import Ints
from kvferry.telemetry.steps import timed_stage
from kvferry.transfer import borrowing
from kvferry.transfer.abort import Abort
from kvferry.transfer.handles import Transfer
from kvferry.transfer.peer import Peer
from kvferry.transfer.pool import Session
from kvferry.transfer.protocol import Await, Claim, Grant, Ready, Renew
from kvferry.transfer.region import read_description
from kvferry.transfer.routing import Memory, Route, choose_route
from kvferry.transfer.wire_arrays import ints_from

if TYPE_CHECKING:
    from kvferry.memory.gpu.context import Event


class Selection(msgspec.Struct, frozen=True):
    """The part of an offer to move. From it both sides work out the same stream."""

    shard: Shard
    positions: bytes | None
    skip_tokens: int

    def apply(self, offered: Placement) -> tuple[Placement, Stream]:
        source = offered if self.positions is None else offered.select(ints_from(self.positions))
        return source, stream_from(source, self.shard, self.skip_tokens)


@dataclass
class Pull:
    peer: Peer
    claim: Claim
    selection: Selection
    pages: Pages
    blocks: Ints
    queued_at: float
    earlier_work: "Event | None"  # on a GPU, it may still use the target's blocks

    @timed_stage("pull")
    def run(self, transfer: Transfer, abort: Abort) -> None:
        try:
            await_work(self.earlier_work, abort.check)
            self.peer.run_request(
                lambda session: self._copy(session, transfer), abort, self.queued_at
            )
        except PeerError as error:
            abort.check()
            if transfer.link and not isinstance(error, PeerTimeoutError):
                self._raise_if_lease_ended()
            raise
        finally:
            transfer.seconds = time.monotonic() - self.queued_at

    def _copy(self, session: Session, transfer: Transfer) -> None:
        grant = session.channel.call(self.claim, Grant)
        theirs, bases = read_description(grant.region)
        check_compatible(theirs.layout, self.pages.layout, self.selection.shard)
        offered = place(theirs.layout, ints_from(grant.blocks), grant.tokens)
        source, stream = self.selection.apply(offered)
        needed = self.pages.layout.blocks_for(source.tokens)
        if needed != len(self.blocks):
            raise BlockError(
                f"What is pulled fills {needed} target blocks, but {len(self.blocks)} were named. "
                "Name exactly that many, or take part of the offer with select=."
            )
        memory = Memory(theirs.arenas, theirs.offsets, bases, theirs.on_gpu)
        route = choose_route(self.peer, session, memory, self.pages.site)
        try:
            if grant.ready_layers is None:
                self._read(session, route, transfer, source, stream)
            else:
                self._read_layers(session, route, transfer, source, stream, grant.ready_layers)
        finally:
            transfer.link, transfer.link_reason = route.link, route.reason
            transfer.fell_back = route.fell_back

    def _read_layers(
        self,
        session: Session,
        route: Route,
        transfer: Transfer,
        source: Placement,
        stream: Stream,
        ready: int,
    ) -> None:
        """Takes the layers that are ready, and asks for more, which also confirms the lease."""
        held, wanted = source.layout.shard.layers, set(stream.shard.layers)
        while wanted:
            layers = tuple(layer for layer in held[:ready] if layer in wanted)
            wanted.difference_update(layers)
            more = functools.partial(session.channel.call, Await(self.claim.lease, ready), Ready)
            if not layers:
                ready = more().layers
                continue
            part = stream._replace(shard=replace(stream.shard, layers=layers))
            reply = self._read(session, route, transfer, source, part, more if wanted else None)
            ready = reply.layers if wanted else ready

    def _read(
        self,
        session: Session,
        route: Route,
        transfer: Transfer,
        source: Placement,
        stream: Stream,
        confirm: Callable[[], Ready] | None = None,
    ) -> Any:
        target = locate(place(self.pages.layout, self.blocks), self.pages.bases, stream)
        loan = borrowing.Loan(
            self.claim.lease,
            msgspec.msgpack.encode(replace(self.selection, shard=stream.shard)),
            lambda plane_bases: locate(source, plane_bases, stream),
        )
        reply = borrowing.read(session, route, loan, Located(target, self.pages.site), confirm)
        transfer.nbytes += total_bytes(target)
        transfer.descriptors += len(target)
        return reply

    def _raise_if_lease_ended(self) -> None:
        """An owner stops a send by closing its connection, which looks like its death."""
        try:
            self.peer.tell(Renew(self.claim.lease))
        except LeaseEndedError as error:
            raise error from None
        except PeerError:
            return
