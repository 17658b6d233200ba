"""A fixed pool of connections to one peer."""

import contextlib
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvferry.errors import (
    ClosedError,
    ConnectionLimitError,
    KVFerryError,
    LeaseEndedError,
    PeerError,
    PeerTimeoutError,
)
from kvferry.memory.parallel import usable_threads
from kvferry.native.interrupts import Mutex, call_with_cleanup
from kvferry.settings import Settings
from kvferry.transfer.abort import Abort
from kvferry.transfer.address import Address
from kvferry.transfer.channel import Channel
from kvferry.transfer.dialing import dial
from kvferry.transfer.handshake import peer_credentials, process_name
from kvferry.transfer.protocol import Welcome

_CANCEL_POLL_S = 0.02
# Most replies come sooner than a sleeping thread could wake and win back the GIL.
_REPLY_POLL_S = 0.0005


def reply_poll_s(welcome: Welcome) -> float:
    """Spinning would delay a peer that needs this process's GIL, or its only CPU."""
    is_apart = not welcome.name.startswith(process_name()) and usable_threads() > 1
    return _REPLY_POLL_S if is_apart else 0.0


class Session:
    """The connections that one request has to itself: `channel`, and more lanes on demand."""

    def __init__(self, address: Address, settings: Settings, abort: Abort) -> None:
        self.address, self.settings, self.abort = address, settings, abort
        self.channel, self.welcome = dial(address, settings, abort.watch)
        self.channels = [self.channel]
        self.pid = peer_credentials(self.channel)[0] if self.channel.is_local else 0
        self.channel.poll_s = reply_poll_s(self.welcome)
        self.obstacles: dict[str, str | None] = {}  # what testing each link showed
        self.announced_link = ""  # the one that a store was last told of
        self.is_near = self.channel.is_on_this_host()

    def lanes(self, count: int) -> list[Channel]:
        """Returns `count` connections, or fewer if the peer is at its connection limit."""
        with contextlib.suppress(ConnectionLimitError):
            while len(self.channels) < count:
                channel, _ = dial(self.address, self.settings, self.abort.watch)
                self.channels.append(channel)
        return self.channels[:count]

    def is_usable(self) -> bool:
        return all(channel.is_open_and_quiet() for channel in self.channels)

    def close(self) -> None:
        for channel in self.channels:
            channel.close()


@dataclass(eq=False, slots=True)
class _Checkout:
    """What one request has taken from the pool so far, so that it can be released at any point."""

    abort: Abort
    session: Session | None = None
    has_succeeded: bool = False


class Pool:
    """Sessions open on first use, at the first address that answers, and stay open."""

    def __init__(
        self, addresses: Sequence[Address], settings: Settings, size: int, boot: bytes | None
    ) -> None:
        self._addresses, self._settings, self._size, self._boot = addresses, settings, size, boot
        self._idle: list[Session] = []
        self._active: set[_Checkout] = set()
        self._waiting: set[_Checkout] = set()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = Mutex()
        self._last_stall: tuple[float, str] = (0.0, "")
        self._closed = False

    def run_request[T](
        self, request: Callable[[Session], T], abort: Abort, queued_at: float | None = None
    ) -> T:
        """Calls `request` with a session of its own, and returns its result.

        Any exception closes the session, which frees what the peer kept for it.
        """
        checkout = _Checkout(abort)

        def run() -> T:
            self._acquire_slot(checkout, queued_at or time.monotonic())
            try:
                result = request(self._prepare_session(checkout))
            except PeerTimeoutError as error:
                self._last_stall = time.monotonic(), str(error)
                raise
            except OSError as error:
                abort.check()  # a cancellation looks like a lost connection
                if checkout.session and not isinstance(error, KVFerryError):  # from a link's kernel
                    raise checkout.session.channel.explain(error) from None
                raise
            checkout.has_succeeded = True
            return result

        return call_with_cleanup(run, lambda: self._release(checkout))

    def _acquire_slot(self, checkout: _Checkout, queued_at: float) -> None:
        """Waits for a free slot, and takes an idle session if there is one."""
        while True:
            with self._lock:
                checkout.abort.check()
                if self._closed:
                    raise ClosedError("This client is closed. Connect again.")
                stalled_at, message = self._last_stall
                if queued_at < stalled_at:  # a whole queue shares one timeout
                    raise PeerTimeoutError(message)
                if len(self._active) < self._size:
                    self._waiting.discard(checkout)
                    self._active.add(checkout)
                    if self._idle:  # an interrupt after `pop` would lose the session
                        checkout.session = self._idle[-1]
                        del self._idle[-1]
                    return
                self._waiting.add(checkout)
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_CANCEL_POLL_S)

    def _prepare_session(self, checkout: _Checkout) -> Session:
        if checkout.session and not checkout.session.is_usable():
            checkout.session.close()
            checkout.session = None
        session = checkout.session = checkout.session or self.open_session(checkout.abort)
        session.abort = checkout.abort
        for channel in session.channels:
            checkout.abort.watch(channel)
        return session

    def _release(self, checkout: _Checkout) -> None:
        """Frees the slot, and keeps or closes the session. It is idempotent."""
        if checkout.has_succeeded:
            checkout.abort.unwatch()
        else:
            checkout.abort.close_watched()
        with self._lock:
            session = checkout.session
            if session and checkout.has_succeeded and not self._closed:
                checkout.session = None
                self._idle.append(session)
            elif session:
                session.close()
            self._waiting.discard(checkout)
            self._active.discard(checkout)
            if self._waiting:
                self._wakeups.put(None)

    def open_session(self, abort: Abort) -> Session:
        """Returns a new session, which counts against no slot."""
        *preferred, last = self._addresses
        for address in preferred:
            try:
                return self._open_at(address, abort)
            except PeerTimeoutError:
                raise
            except (PeerError, LeaseEndedError):
                abort.check()
        return self._open_at(last, abort)

    def _open_at(self, address: Address, abort: Abort) -> Session:
        session = Session(address, self._settings, abort)
        if self._boot not in (None, session.welcome.boot):
            session.close()
            raise LeaseEndedError(
                f"The agent at {address} has restarted since it made the offer. Ask for a new one."
            )
        return session

    def prune(self) -> bool:
        """Closes the idle sessions that the peer has dropped. True if any session remains."""
        with self._lock:
            for session in [idle for idle in self._idle if self._closed or not idle.is_usable()]:
                session.close()
                self._idle.remove(session)
            return bool(self._idle or self._active)

    def close(self) -> None:
        """Busy sessions close when returned: closing one early would free memory it writes to."""
        self._closed = True
        self.prune()
