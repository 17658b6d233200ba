"""Another agent or a store, as this process sees it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from kvferry.errors import KVFerryError, PeerTimeoutError
from kvferry.native.interrupts import DaemonThread, Mutex, run_to_completion
from kvferry.settings import Settings
from kvferry.telemetry.notices import Notices
from kvferry.transfer.abort import Abort
from kvferry.transfer.address import Address
from kvferry.transfer.links.mapped import MappedArenas
from kvferry.transfer.links.packing import Pace
from kvferry.transfer.pool import Pool, Session
from kvferry.transfer.protocol import Done, Heartbeat, Message, Pulse
from kvferry.transfer.workers import Workers

SESSIONS_PER_PEER = 4
_IDLE_HEARTBEAT_S = 1.0
_PROMPT_HEARTBEAT_S = 0.02

logger = logging.getLogger(__name__)


class _Hold(NamedTuple):
    lease: bytes
    interval_s: float
    until: float


class Peer:
    """While anything is open, a thread renews the leases in use and drops what the peer freed.

    With nothing open a peer holds no thread, socket or mapping.
    """

    def __init__(
        self, addresses: Sequence[Address], settings: Settings, boot: bytes | None = None
    ) -> None:
        self.arenas = MappedArenas()
        self.rdma_fault = 0.0, ""  # until when to do without it, and why
        self.read_pace, self.write_pace = Pace(), Pace()
        self.workers = Workers(SESSIONS_PER_PEER)
        self._data = Pool(addresses, settings, SESSIONS_PER_PEER, boot)
        # Its own connection, so that renewals never wait behind bulk bytes.
        self._control = Pool(addresses, settings, 1, boot)
        self._held: dict[object, _Hold] = {}
        self._lock = Mutex()
        self._changed = threading.Condition(self._lock)
        self._keeper: DaemonThread | None = None
        self._next_beat = 0.0
        self._closing = Abort()
        self._notices = Notices(logger)

    def run_request[T](
        self, request: Callable[[Session], T], abort: Abort, queued_at: float | None = None
    ) -> T:
        """Calls `request` with a data session. If it raises, the session's lease is not renewed."""

        def run(session: Session) -> T:
            try:
                self._beat_within(_IDLE_HEARTBEAT_S)
                return request(session)
            except BaseException:
                run_to_completion(lambda: self.let_go(session))
                raise

        return self._data.run_request(run, abort, queued_at)

    def session(self, abort: Abort) -> closing[Session]:
        """Opens a session outside the pool, to inspect the peer's links."""
        return closing(self._data.open_session(abort))

    def tell(self, request: Message) -> None:
        """One short request on the control connection."""

        def send_request(session: Session) -> None:
            self._beat_within(_IDLE_HEARTBEAT_S)
            session.channel.call(request, Done)

        self._control.run_request(send_request, Abort())

    def hold(
        self,
        holder: object,
        lease_id: bytes,
        ttl_s: float,
        is_urgent: bool = False,
        limit_s: float = math.inf,
    ) -> None:
        """Renews a lease until `let_go`, so a slow reader keeps it and a frozen one does not."""
        self._held[holder] = _Hold(lease_id, ttl_s / 4, time.monotonic() + limit_s)
        # One that must queue has not claimed its lease, of which little may be left.
        is_queued = is_urgent or len(self._held) > SESSIONS_PER_PEER
        self._beat_within(min(ttl_s / 4, _PROMPT_HEARTBEAT_S if is_queued else _IDLE_HEARTBEAT_S))

    @property
    def held_leases(self) -> int:
        return len(self._held)

    def let_go(self, holder: object) -> None:
        self._held.pop(holder, None)

    def _beat_within(self, delay_s: float) -> None:
        due = time.monotonic() + delay_s
        with self._lock:
            if self._keeper is None:
                self._next_beat = due
                self._start_keeper()
            elif due < self._next_beat:
                self._changed.notify()  # first, so that an interrupt cannot lose the wakeup
                self._next_beat = due

    def _start_keeper(self) -> None:
        """If no thread can start, the request continues, and the next one tries again."""
        keeper: DaemonThread = DaemonThread(lambda: self._keep(keeper), "kvferry-peer")
        try:
            keeper.start()
        except RuntimeError as error:
            self._notices.warn(f"Leases are not renewed until the next request: {error}.")
        else:
            self._keeper = keeper

    def _keep(self, keeper: DaemonThread) -> None:
        with self._lock:
            if self._keeper is not keeper:  # the call that started it was interrupted
                return
        while self._await_beat():
            try:
                self._send_heartbeat()
            except Exception as error:  # noqa: BLE001 - the next heartbeat may succeed
                self._notices.crash("A heartbeat", error)
        self.arenas.forget(self.arenas.ids())  # not under the lock, as unpinning takes long

    def _send_heartbeat(self) -> None:
        """A failure here reaches the transfers by their own connections."""
        now, arenas = time.monotonic(), self.arenas.ids()
        leases = [hold.lease for hold in list(self._held.values()) if now < hold.until]
        if not leases and not arenas:
            return
        heartbeat = Heartbeat(leases, arenas)
        try:
            pulse = self._control.run_request(
                lambda session: session.channel.call(heartbeat, Pulse), self._closing
            )
        except PeerTimeoutError:  # it may come back, and pinning again would be slow
            return
        except KVFerryError:
            self.arenas.forget(arenas)
        else:
            self.arenas.forget(pulse.freed_arenas)

    def _await_beat(self) -> bool:
        """False when nothing is left to keep."""
        with self._lock:
            while (
                not self._closing.requested and (wait_s := self._next_beat - time.monotonic()) > 0
            ):
                self._changed.wait(wait_s)
            is_open = self._data.prune() | self._control.prune()
            if self._closing.requested or not (is_open or self._held or self.arenas.ids()):
                self._keeper = None
                return False
            delays = [hold.interval_s for hold in list(self._held.values())]
            self._next_beat = time.monotonic() + min([_IDLE_HEARTBEAT_S, *delays])
            return True

    def close(self) -> None:
        self._closing.request()
        self._data.close()
        self._control.close()
        self.workers.close()
        with self._lock:
            keeper = self._keeper
            self._changed.notify()
        if keeper:
            keeper.join()
