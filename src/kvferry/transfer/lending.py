"""Answers to the requests that every owner of leases gets, be it an engine or a store."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from kvferry.errors import LeaseEndedError, LinkError, ProtocolError
from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory import staging
from kvferry.memory.arena import Arena
from kvferry.memory.parallel import Control
from kvferry.memory.sites import Located
from kvferry.settings import Settings
from kvferry.transfer.leases import Lease, LeaseTable, Outcome
from kvferry.transfer.links import tcp
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.protocol import (
    Done,
    Export,
    Exported,
    Expose,
    Fetch,
    Finish,
    Heartbeat,
    Map,
    Pulse,
    Read,
    Release,
    Renew,
    Working,
    Write,
    lane_range,
)
from kvferry.transfer.server import Connection, Handler

if TYPE_CHECKING:
    from kvferry.memory.gpu.ipc import Allocation


class Lender:
    def __init__(self, leases: LeaseTable, settings: Settings) -> None:
        self._leases, self._settings = leases, settings
        self._arenas: weakref.WeakValueDictionary[bytes, Arena | Allocation]
        self._arenas = weakref.WeakValueDictionary()

    def share(self, arena: "Arena | Allocation") -> None:
        """Lets peers on this host map `arena` for as long as it lives."""
        self._arenas[arena.id] = arena

    def handlers(self) -> dict[type, Handler]:
        return {
            Map: self._map,
            Export: self._export,
            Expose: self._expose,
            Fetch: self._fetch,
            Read: self._read,
            Write: self._write,
            Finish: self._finish,
            Renew: self._renew,
            Release: self._release,
            Heartbeat: self._heartbeat,
        }

    def _map(self, connection: Connection, request: Map) -> None:
        connection.channel.send(Done(), self._shared(connection, request.arena, "shm").fd)

    def _export(self, connection: Connection, request: Export) -> Exported:
        return Exported(self._shared(connection, request.arena, "cuda-ipc").handle)

    def _shared(self, connection: Connection, arena_id: bytes, link: str) -> Any:
        arena = self._arenas.get(arena_id)
        is_there = arena is not None and isinstance(arena, Arena) == (link == "shm")
        if not (is_there and connection.channel.is_local and link in self._settings.links):
            raise LinkError("its owner does not share it")
        return arena

    def _expose(self, connection: Connection, request: Expose) -> None:
        with self._leases.holding(request.lease, connection.channel.interrupt) as lease:
            source = Located(self._spans(lease, request, request.selection), lease.site)
            nixl.send(self._settings, connection.channel, source, Control())

    def _fetch(self, connection: Connection, request: Fetch) -> None:
        with self._leases.holding(request.lease, connection.channel.interrupt) as lease:
            target = Located(self._spans(lease, request, b""))
            nixl.receive(self._settings, connection.channel, target, Control())
            lease.written.add((0, request.nbytes))

    def _read(self, connection: Connection, request: Read) -> None:
        channel = connection.channel
        with self._leases.holding(request.lease, channel.interrupt) as lease:
            spans = self._spans(lease, request, request.selection)
            part = lane_range(request.nbytes, request.lane, request.lanes)
            source = Located(spans, lease.site).cut(*part)
            with staging.sending.borrow_for(source, lambda: channel.send(Working())) as stage:
                channel.send(Done())
                tcp.send_lane(channel, source, stage, Control(), packed=request.packed)

    def _write(self, connection: Connection, request: Write) -> Done:
        channel = connection.channel
        with self._leases.holding(request.lease, channel.interrupt) as lease:
            spans = self._spans(lease, request, b"")
            part = lane_range(request.nbytes, request.lane, request.lanes)
            channel.send(Done())
            target = Located(spans).cut(*part)
            tcp.receive_lane(channel, target, None, Control(), packed=request.packed)
            lease.written.add(part)
        return Done()

    def _spans(
        self, lease: Lease, request: Read | Write | Expose | Fetch, selection: bytes
    ) -> Spans:
        if isinstance(request, Read | Write):
            link, is_valid = "tcp", request.lane < request.lanes
        else:
            link, is_valid = "nixl", request.nbytes > 0
        if link not in self._settings.links:
            raise LinkError(f"The owner does not allow the {link} link. Add it to its links.")
        if lease.writable != isinstance(request, Write | Fetch) or not is_valid:
            raise ProtocolError(f"This lease allows no such {type(request).__name__}.")
        spans = lease.locate(selection)
        if total_bytes(spans) != request.nbytes:
            raise ProtocolError(f"The lease has {total_bytes(spans)} bytes, not {request.nbytes}.")
        return spans

    def _finish(self, connection: Connection, request: Finish) -> None:
        # Held until the reply is out, since the owner may exit the moment its offer is done.
        with self._leases.holding(request.lease, lambda: None) as lease:
            if lease.writable:
                raise ProtocolError("A lease for writing ends with Commit.")
            self._leases.finish(lease)
            connection.channel.send(Done())
        connection.use(None)

    def _renew(self, _: Connection, request: Renew) -> Done:
        self._leases.renew(request.lease)
        return Done()

    def _release(self, connection: Connection, request: Release) -> Done | None:
        try:
            with self._leases.holding(request.lease, lambda: None) as lease:
                if lease.writable:
                    raise ProtocolError("A lease for writing ends with Commit.")
                self._leases.end(lease.id, Outcome.RELEASED)
                connection.channel.send(Done())
        except LeaseEndedError:
            return Done()
        return None

    def _heartbeat(self, _: Connection, request: Heartbeat) -> Pulse:
        for lease_id in request.leases:
            with contextlib.suppress(LeaseEndedError):
                self._leases.renew(lease_id)
        return Pulse([arena for arena in request.arenas if arena not in self._arenas])
