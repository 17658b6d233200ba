"""The store's server: the requests of store/messages.py, answered from its tiers."""

import importlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from kvferry.errors import (
    KVFerryError,
    LayoutError,
    LimitError,
    PeerError,
    ProtocolError,
)
from kvferry.kv.spans import keep_ranges, shift, total_bytes
from kvferry.memory.headroom import headroom, require_headroom
from kvferry.native.jit import Ints
from kvferry.settings import GIB, LINKS, MIB, Settings
from kvferry.store.ledger import Ledger
from kvferry.store.memory_tier import MemoryTier
from kvferry.store.messages import (
    MAX_RANGES,
    MISSING,
    Ages,
    Announce,
    Clear,
    Cleared,
    Commit,
    Contains,
    Delete,
    Flags,
    Flush,
    Inquire,
    Keys,
    Leased,
    Lookup,
    Report,
    Reserve,
    Tally,
    Times,
    Whereabouts,
    namespace_id,
)
from kvferry.store.retry import start_thread
from kvferry.store.tiers import Held, Pulse, Tiers
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.traffic import busiest_clients
from kvferry.transfer.address import Address
from kvferry.transfer.leases import Lease
from kvferry.transfer.lending import Lender
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.links.nixl.lasting import Lasting
from kvferry.transfer.protocol import Done, Working, lane_range
from kvferry.transfer.server import MAX_CONNECTIONS, Connection, Handler, Server
from kvferry.transfer.wire_arrays import ints_from

DEFAULT_BUDGET_CAP_BYTES = 4 * GIB
_MIN_EXPIRY_PAUSE_S, _EXPIRIES_PER_TTL = 0.25, 16

logger = logging.getLogger(__name__)


def default_budget() -> int:
    """A quarter of what this process may still take, up to 4 GiB."""
    return max(MIB, min(DEFAULT_BUDGET_CAP_BYTES, headroom().nbytes // 4 // MIB * MIB))


@dataclass(eq=False, kw_only=True)
class _StoreLease(Lease):
    held: Held
    mapped: bool


def _checked_ranges(data: bytes, keys: Keys) -> Ints:
    ranges = ints_from(data, columns=2)
    if len(ranges) * len(keys.lengths) > MAX_RANGES:
        raise LimitError(f"One call reads over {MAX_RANGES:,} ranges. Ask for fewer keys at once.")
    edges = np.concatenate([[0], ranges.ravel()])
    if (edges[1:] < edges[:-1]).any():
        raise LayoutError("Give ranges as ascending (start, stop) pairs that do not overlap.")
    return ranges


def _size_in_ranges(sizes: Ints, ranges: Ints) -> Ints:
    kept = np.diff(np.minimum(ranges, sizes[:, np.newaxis, np.newaxis])).sum(axis=(1, 2))
    return np.where(sizes == MISSING, MISSING, kept)


def load_tiers(settings: Settings) -> None:
    """A store loads only the kernels of the tiers that it has."""
    if settings.disk or settings.object_store:
        importlib.import_module("kvferry.store.opening")


def _open_tiers(memory: MemoryTier, settings: Settings) -> Tiers:
    if not settings.disk and not settings.object_store:
        return Tiers(memory)
    from kvferry.store.opening import open_all_tiers

    return open_all_tiers(memory, settings)


def _pulse(connection: Connection) -> Pulse:
    return lambda: connection.channel.send(Working())


def _announce(connection: Connection, request: Announce) -> Done:
    caller = connection.caller
    caller.name, caller.fell_back = request.name, request.fell_back
    caller.link = request.link if request.link in LINKS else "other"  # it becomes a label
    return Done()


Handlers = dict[type, Handler]


class StoreServer:
    def __init__(
        self,
        addresses: Sequence[Address],
        settings: Settings,
        extend: Callable[["StoreServer", Handlers], Handlers] = lambda _, handlers: handlers,
    ) -> None:
        """`extend` may change the handlers and the tiers before the first client is served."""
        settings.require_whole_tiers()
        budget_bytes = settings.memory or default_budget()
        require_headroom(budget_bytes, "A memory budget", "Lower --memory, or raise that limit.")
        self.settings = settings
        self._started_at, self._is_draining = time.monotonic(), False
        quotas = {
            namespace_id(name): min(nbytes, budget_bytes)
            for name, nbytes in settings.quotas.items()
        }
        self.memory = MemoryTier(budget_bytes, quotas=quotas, ttl_s=settings.ttl_s)
        arena = self.memory.arena
        self._server = Server(addresses, settings, arena.id if arena.fd is not None else None)
        self.addresses = self._server.addresses
        self._closing = threading.Event()
        self._reaper: threading.Thread | None = None
        try:
            self.tiers = _open_tiers(self.memory, settings)
        except BaseException:
            self._server.close()
            raise
        try:
            self._start_serving(extend)
        except BaseException:
            self.close()
            raise

    def _start_serving(self, extend: Callable[["StoreServer", Handlers], Handlers]) -> None:
        settings = self.settings
        tiers = self.tiers
        arena = self.memory.arena
        self._lasting = Lasting.of_arena(arena)
        nixl.prepare(settings, self._lasting)
        lender = Lender(self._server.leases, settings)
        lender.share(arena)
        self._ledger = ledger = Ledger()
        handlers: dict[type, Handler] = {
            Contains: lambda _, request: Flags(tiers.contains(request.keys, request.refresh)),
            Delete: lambda client, request: Flags(tiers.delete(request.keys, _pulse(client))),
            Clear: lambda client, request: Cleared(tiers.clear(request.namespace, _pulse(client))),
            Ages: self._ages,
            Flush: self._flush,
            Whereabouts: self._whereabouts,
            Announce: _announce,
            Tally: lambda _, request: ledger.add(request),
            Inquire: lambda _, __: Report(self.status()),
            Lookup: self._lookup,
            Reserve: self._reserve,
            Commit: self._commit,
        }
        self._server.start(lender.handlers() | extend(self, handlers))
        if settings.ttl_s:
            pause_s = max(_MIN_EXPIRY_PAUSE_S, settings.ttl_s / _EXPIRIES_PER_TTL)
            self._reaper = start_thread("kvferry-expiry", partial(self._expire, pause_s))

    def _expire(self, pause_s: float) -> None:
        notices = Notices(logger)
        while not self._closing.wait(pause_s):
            try:
                self.memory.expire()
            except Exception as error:  # noqa: BLE001 - the next pass frees the same entries
                notices.crash("Freeing expired entries", error)

    def _ages(self, connection: Connection, request: Ages) -> Times:
        seconds = np.maximum(self.memory.clock.now_s() - self.tiers.put_times(request.keys), 0)
        return Times(seconds.astype("<f8").tobytes())

    def _whereabouts(self, connection: Connection, request: Whereabouts) -> Flags:
        statuses = self.tiers.whereabouts(request.keys, request.refresh, request.prefetch)
        return Flags(statuses.tobytes())

    def _lookup(self, connection: Connection, request: Lookup) -> Leased:
        self._refuse_if_draining()
        ranges = None if request.ranges is None else _checked_ranges(request.ranges, request.keys)
        held = self.tiers.lookup(request.keys, _pulse(connection))
        if ranges is not None:
            spans, sizes = keep_ranges(held.pins.spans, np.maximum(held.sizes, 0), ranges)
            held.pins = held.pins._replace(spans=spans)
            held.sizes = np.where(held.sizes < 0, MISSING, sizes)
            held.later = None if held.later is None else _size_in_ranges(held.later, ranges)
        return self._lease(connection, held, mapped=False)

    def _reserve(self, connection: Connection, request: Reserve) -> Leased:
        self._refuse_if_draining()
        if request.mapped and not connection.channel.is_local:
            raise ProtocolError("Only a client on a Unix socket can map the arena.")
        held = self.tiers.reserve(
            request.keys, ints_from(request.sizes), request.after, _pulse(connection)
        )
        return self._lease(connection, held, mapped=request.mapped)

    def _refuse_if_draining(self) -> None:
        if self._is_draining:
            raise PeerError("The store is stopping. Retry once it has restarted.")

    def _lease(self, connection: Connection, held: Held, *, mapped: bool) -> Leased:
        leases, tiers, pins = self._server.leases, self.tiers, held.pins
        held.caller = connection.caller
        lease = _StoreLease(
            id=leases.new_id(),
            locate=lambda _: shift(pins.spans, tiers.memory.arena.address),
            on_free=lambda _: tiers.release(held),
            # Nothing can stop a frozen writer's copy, so only its connection's end frees its slots.
            ttl_s=math.inf if mapped else self.settings.lease_s,
            ends_when_unused=True,
            writable=pins.new_rows is not None,
            held=held,
            mapped=mapped,
        )
        try:
            leases.add(lease)
        except KVFerryError:
            tiers.release(held)
            raise
        connection.use(lease.id)
        spans = pins.spans.tobytes() if connection.channel.is_local else b""
        later = b"" if held.later is None else held.later.tobytes()
        mark = tiers.mark() if lease.writable else b""
        return Leased(lease.id, self.settings.lease_s, held.sizes.tobytes(), spans, later, mark)

    def _commit(self, connection: Connection, request: Commit) -> Done:
        leases = self._server.leases
        with leases.holding(request.lease, lambda: None) as lease:
            if not (
                isinstance(lease, _StoreLease) and lease is connection.lease and lease.writable
            ):
                raise ProtocolError("This connection has no such reservation.")
            nbytes, lanes = total_bytes(lease.held.pins.spans), len(lease.written)
            parts = {lane_range(nbytes, lane, lanes) for lane in range(lanes)}
            is_whole = lease.mapped or not nbytes or (parts and parts == lease.written)
            if not is_whole or len(lease.interrupts) > 1:
                raise ProtocolError("The entries have not arrived whole, so none is stored.")
            leases.finish(lease)
            self.tiers.publish(lease.held)
            if request.stamp:  # a cluster's client is copying hot entries to this host
                self.tiers.cache_from_bucket(lease.held)
        connection.use(None)
        return Done()

    def _flush(self, connection: Connection, request: Flush) -> Done:
        self.tiers.flush(request.mark, _pulse(connection))
        return Done()

    @property
    def is_listening(self) -> bool:
        return self._server.is_listening

    @property
    def admits_clients(self) -> bool:
        has_room = self._server.connection_count < MAX_CONNECTIONS
        return self.is_listening and has_room and not self._is_draining

    def status(self) -> dict[str, Any]:
        used, fronts = self.memory.quota_bytes(), self.tiers.fronts
        callers = self._server.callers() + [fronts] * bool(fronts.calls)
        return {
            "name": self._server.name,
            "pid": os.getpid(),
            "addresses": self.addresses,
            "uptime_s": round(time.monotonic() - self._started_at, 3),
            "connections": self._server.connection_count,
            "leases": len(self._server.leases),
            "tiers": self.tiers.status(),
            "quotas": {
                name: {"budget_bytes": nbytes, "used_bytes": used[namespace_id(name)]}
                for name, nbytes in self.settings.quotas.items()
            },
            "front_events": dict(self.tiers.front_events),
            "requests": self._ledger.status(),
            "clients": busiest_clients(callers),
            **self.tiers.traffic.status(),
        }

    def drain(self) -> None:
        """Refuses new leases, and gives those that are open `timeout_s` to finish."""
        self._is_draining = True
        self._server.drain(time.monotonic() + self.settings.timeout_s)

    def close(self) -> None:
        """Returns once what was put is in every tier, unless one is stuck."""
        self._closing.set()
        if self._reaper:
            self._reaper.join()
        try:
            self._server.close()
        finally:
            self.tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
