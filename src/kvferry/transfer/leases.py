"""Leases: memory promised to a peer for a while, and taken back exactly once."""

import enum
import itertools
import logging
import math
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from blake3 import blake3

from kvferry.errors import ClosedError, LeaseEndedError, LimitError, TicketError
from kvferry.kv.spans import Spans
from kvferry.memory.precedence import hand_offs
from kvferry.memory.sites import Site
from kvferry.native.interrupts import Mutex
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.transfers import TransferStats
from kvferry.transfer.protocol import MAX_LEASES

_REMEMBERED_OUTCOMES = 1024
_MIN_SWEEP_PAUSE_S = 0.02
_SWEEP_PAUSE_PER_LEASE_S = 1e-5  # a sweep visits every lease; this keeps it to a few percent

logger = logging.getLogger(__name__)


class Outcome(enum.StrEnum):
    PULLED = "pulled"
    RELEASED = "released"
    EXPIRED = "expired"
    REVOKED = "revoked"


@dataclass(eq=False, kw_only=True)
class Lease:
    id: bytes
    locate: Callable[[bytes], Spans]  # the memory that a peer's selection covers
    on_free: Callable[[Outcome], None]  # runs once, after the end and after all local I/O
    ttl_s: float
    site: Site = None
    readers: int = 1  # how many may still finish
    ends_when_unused: bool = False
    writable: bool = False
    is_hand_off: bool = False  # saves give way while it is in use
    written: set[tuple[int, int]] = field(default_factory=set)  # ranges that arrived whole
    deadline: float = math.inf
    outcome: Outcome | None = None
    users: int = 0  # connections in the middle of using it
    interrupts: list[Callable[[], None]] = field(default_factory=list)  # one per local I/O


class LeaseTable:
    """Thread-safe. A thread of its own ends leases that run out, with no traffic needed."""

    def __init__(self) -> None:
        self.stats = TransferStats()  # the owner's side: expiries, and readers that gave up
        self._leases: dict[bytes, Lease] = {}
        self._outcomes: OrderedDict[bytes, Outcome] = OrderedDict()
        self._cut_short: deque[bytes] = deque(maxlen=_REMEMBERED_OUTCOMES)
        self._lock = Mutex()
        self._changed = threading.Condition(self._lock)
        self._next_sweep = math.inf
        self._closed = False
        self._id_key, self._counter = os.urandom(32), itertools.count()
        self._notices = Notices(logger)
        self._sweeper = threading.Thread(target=self._sweep, name="kvferry-leases", daemon=True)
        self._sweeper.start()

    def __len__(self) -> int:
        return len(self._leases)

    def new_id(self) -> bytes:
        # As unguessable as os.urandom, which would let go of the GIL.
        return blake3(next(self._counter).to_bytes(8), key=self._id_key).digest(16)

    def add(self, lease: Lease) -> None:
        with self._lock:
            if self._closed:
                raise ClosedError("The agent is closed. Make a new one.")
            if len(self._leases) >= MAX_LEASES:
                raise LimitError(f"{MAX_LEASES:,} leases are open. Wait for some, or cancel them.")
            if lease.id in self._leases or lease.id in self._outcomes:
                raise TicketError("That lease_id has been used. Give each offer a new one.")
            lease.deadline = time.monotonic() + lease.ttl_s
            self._leases[lease.id] = lease
            if lease.deadline < self._next_sweep:
                self._changed.notify()  # first, so that an interrupt cannot lose the wakeup
                self._next_sweep = lease.deadline

    def roll_back(self, lease: Lease) -> None:
        """Revokes a lease whose `add` may have failed. Its `on_free` must be idempotent."""
        with self._lock:
            if self._leases.get(lease.id) is lease:
                self._end(lease, Outcome.REVOKED)
            is_free = not lease.interrupts
        if is_free:
            lease.on_free(lease.outcome or Outcome.REVOKED)

    def renew(self, lease_id: bytes) -> Lease:
        """Gives a live lease its whole duration again, and raises for any other."""
        with self._lock:
            return self._renew(lease_id)

    def _renew(self, lease_id: bytes) -> Lease:
        if lease := self._leases.get(lease_id):
            lease.deadline = time.monotonic() + lease.ttl_s
            return lease
        outcome = self._outcomes.get(lease_id)
        cause = {
            None: "is unknown to its owner",
            Outcome.EXPIRED: "expired before it was renewed or finished",
            Outcome.PULLED: "was already pulled by all of its readers",
        }.get(outcome, f"was {outcome}")
        raise LeaseEndedError(f"The lease {cause}. Treat it as a miss, or ask for a new one.")

    def attach(self, lease_id: bytes) -> Lease:
        with self._lock:
            lease = self._renew(lease_id)
            lease.users += 1
        if lease.is_hand_off:
            hand_offs.begin()
        return lease

    def detach(self, lease: Lease) -> None:
        if lease.is_hand_off:
            hand_offs.end()
        with self._lock:
            lease.users -= 1
            unused = lease.ends_when_unused and not lease.users
        if unused:
            self.end(lease.id, Outcome.REVOKED)

    def note_abandoned(self, lease: Lease) -> None:
        """A connection has closed in the middle of using the lease."""
        if lease.outcome is not Outcome.EXPIRED:  # which has counted it
            self.stats.record_failed_transfer()

    def was_cut_short(self, lease_id: bytes) -> bool:
        """Whether a lease that has just expired was in the middle of a transfer."""
        with self._lock:
            return lease_id in self._cut_short

    def drain(self, lease_id: bytes) -> None:
        """Revokes a lease as soon as nobody is in the middle of reading it."""
        try:
            lease = self.attach(lease_id)
        except LeaseEndedError:
            return
        lease.ends_when_unused = True
        self.detach(lease)

    @contextmanager
    def holding(self, lease_id: bytes, interrupt: Callable[[], None]) -> Iterator[Lease]:
        """Keeps a live lease's memory from being freed. Its end calls `interrupt`."""
        with self._lock:
            lease = self._renew(lease_id)
            lease.interrupts.append(interrupt)
        try:
            yield lease
        finally:
            with self._lock:
                lease.interrupts.remove(interrupt)
                outcome = None if lease.interrupts else lease.outcome
            if outcome:
                lease.on_free(outcome)

    def finish(self, lease: Lease) -> None:
        """Counts one reader of a lease that the caller is `holding`. Raises if it has ended."""
        with self._lock:
            self._renew(lease.id)
            lease.readers -= 1
            if not lease.readers:
                self._end(lease, Outcome.PULLED)

    def end(self, lease_id: bytes, outcome: Outcome) -> None:
        """Does nothing to a lease that has already ended."""
        with self._lock:
            lease = self._leases.get(lease_id)
            is_free = lease is not None and self._end(lease, outcome)
        if lease and is_free:
            lease.on_free(outcome)

    def _end(self, lease: Lease, outcome: Outcome) -> bool:
        lease.outcome = self._outcomes[lease.id] = outcome
        del self._leases[lease.id]
        if len(self._outcomes) > _REMEMBERED_OUTCOMES:
            self._outcomes.popitem(last=False)
        if outcome is Outcome.EXPIRED and lease.users:
            self._cut_short.append(lease.id)
            self.stats.record_failed_transfer()
        elif outcome is Outcome.EXPIRED:
            self.stats.record_kv_expired_req()
        # After a finished pull, a sender is only on its way out, and its connection is still good.
        for interrupt in [] if outcome is Outcome.PULLED else lease.interrupts:
            interrupt()
        return not lease.interrupts

    def _sweep(self) -> None:
        while not self._closed:
            free = self._await_expiries()
            while free:  # no variable may keep the last one's memory alive during the next wait
                try:
                    free.pop().on_free(Outcome.EXPIRED)
                except Exception as error:  # noqa: BLE001 - the other leases must still expire
                    self._notices.crash("Freeing an expired lease", error)

    def _await_expiries(self) -> list[Lease]:
        """Waits for the next deadline, ends what ran out, and returns what is free already."""
        with self._lock:
            while not self._closed and (wait_s := self._next_sweep - time.monotonic()) > 0:
                self._changed.wait(None if wait_s == math.inf else wait_s)
            now = time.monotonic()
            expired = [lease for lease in self._leases.values() if lease.deadline <= now]
            free = [lease for lease in expired if self._end(lease, Outcome.EXPIRED)]
            soonest = min((lease.deadline for lease in self._leases.values()), default=math.inf)
            pause_s = max(_MIN_SWEEP_PAUSE_S, _SWEEP_PAUSE_PER_LEASE_S * len(self._leases))
            self._next_sweep = max(soonest, now + pause_s)
            return free

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
            lease_ids = list(self._leases)
        for lease_id in lease_ids:
            self.end(lease_id, Outcome.REVOKED)
        self._sweeper.join()
