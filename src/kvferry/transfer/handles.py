"""What `offer` and `pull` return: things that end exactly once, and can be waited for."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Self, cast

from kvferry.errors import KVFerryError, LeaseEndedError, TransferCancelledError
from kvferry.native.interrupts import Latch, Mutex, run_to_completion
from kvferry.telemetry.transfers import TransferStats
from kvferry.transfer.abort import Abort
from kvferry.transfer.leases import LeaseTable, Outcome
from kvferry.transfer.readiness import Readiness
from kvferry.transfer.workers import Workers

logger = logging.getLogger(__name__)


class Handle[T]:
    def __init__(self) -> None:
        self._result: T | None = None
        self._error: Exception | None = None
        self._done = Latch()
        self._cleanups: list[Callable[[Any], object]] = []
        self._callbacks: deque[Callable[[Any], object]] = deque()
        self._lock = Mutex()

    def done(self) -> bool:
        """Whether it has ended, in any way. Only then may its blocks be reused."""
        return self._done.is_set

    def add_cleanup(self, cleanup: Callable[[Self], object]) -> None:
        """For kvferry's own use, before the start. `cleanup` runs at least once before the end."""
        self._cleanups.append(cleanup)

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback` with this handle once it is done. It must not block."""
        with self._lock:
            if not self._done.is_set:
                self._callbacks.append(callback)
                return
        self._run_callback(callback)

    def settle(self) -> None:
        """Waits for the end without raising."""
        self._done.wait()

    def _finish(self) -> None:
        """Publishes `_result` or `_error`. After an interrupt, another call completes it."""
        with self._lock:
            for cleanup in self._cleanups:
                cleanup(self)
            self._cleanups.clear()
            self._done.set()
        while self._callbacks:
            with self._lock:
                callback = self._callbacks.popleft() if self._callbacks else None
            if callback:
                self._run_callback(callback)

    def _run_callback(self, callback: Callable[[Self], object]) -> None:
        try:
            callback(self)
        except Exception:
            logger.exception("The done callback %r failed", callback)

    def _wait_for_error(self, timeout: float | None) -> Exception | None:
        """Returns the exception that `wait` must raise, if any."""
        if self._done.wait(timeout):
            return self._error
        return TimeoutError(
            f"Not done after {timeout:g} s, and still going. Wait again, or cancel it."
        )

    def _await(self) -> Generator[Any, None, T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # so that a cancelled await leaves it alone

        def copy_outcome(_: Self) -> None:
            if self._error:
                future.set_exception(self._error)
            else:
                future.set_result(cast(T, self._result))

        self.add_done_callback(copy_outcome)
        return asyncio.wrap_future(future).__await__()


class Offer(Handle[Outcome]):
    """Blocks that are leased to whoever holds `ticket`."""

    expired_unused = False  # it ran out with no transfer in progress

    def __init__(
        self, ticket: str, lease_id: bytes, leases: LeaseTable, readiness: Readiness | None
    ) -> None:
        super().__init__()
        self.ticket = ticket
        self._lease_id = lease_id
        self._leases = leases
        self._readiness = readiness

    def ready(self, layers: int | None = None) -> None:
        """Says that the region's first `layers` layers, or all, are written. Renews the lease."""
        if self._readiness:
            self._readiness.announce(layers)
        with contextlib.suppress(LeaseEndedError):
            self._leases.renew(self._lease_id)

    def wait(self, timeout: float | None = None) -> Outcome:
        """How it ended: "pulled", "released", "expired" or "revoked". The blocks are free again."""
        if error := self._wait_for_error(timeout):
            raise error
        return cast(Outcome, self._result)

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self._await()

    def cancel(self) -> None:
        """Revokes the lease. A pull in progress fails."""
        self._leases.end(self._lease_id, Outcome.REVOKED)

    def drain(self) -> None:
        """Revokes the lease once no pull is in progress."""
        self._leases.drain(self._lease_id)

    def free(self, outcome: Outcome) -> None:
        if outcome is Outcome.EXPIRED:
            self.expired_unused = not self._leases.was_cut_short(self._lease_id)
        self._result = outcome
        self._finish()


class Transfer(Handle[None]):
    """A pull. Its attributes are final once it is done."""

    link: str | None = None
    link_reason = ""  # why no faster link was used
    fell_back = False  # to tcp, where something faster was expected
    nbytes = 0
    descriptors = 0  # the separate pieces of memory that it filled
    seconds = 0.0

    def __init__(
        self, work: Callable[["Transfer", Abort], None], workers: Workers, stats: TransferStats
    ) -> None:
        super().__init__()
        self._work: Callable[[Transfer, Abort], None] | None = work
        self._workers, self._stats = workers, stats
        self._abort = Abort()
        self._running = Mutex()
        self._has_outcome = False

    def start(self) -> None:
        try:
            self._workers.submit(self._run)
        except RuntimeError as error:  # no thread could start
            self._work = None
            self._record_failure(error)
            self._finish()

    def wait(self, timeout: float | None = None) -> Self:
        """Raises what made it fail, or TimeoutError while it goes on.

        An interrupt, such as Ctrl-C, cancels the transfer, and is raised once it is done.
        """
        try:
            # Doing the work here saves two thread switches, of up to 5 ms each in a busy process.
            if timeout is None and self._workers.withdraw(self._run):
                self._run()
            error = self._wait_for_error(timeout)
        except BaseException:
            run_to_completion(self.cancel_and_wait)
            raise
        if error is not None:
            raise error
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._await()
        return self

    def cancel(self) -> None:
        """Stops it soon. The target blocks are the caller's again only once it is done."""
        try:
            self._abort.request()
            if self._workers.withdraw(self._run):
                self._run()
        except BaseException:
            run_to_completion(self.cancel_and_wait)
            raise

    def cancel_and_wait(self) -> None:
        """Returns once it is done. It is idempotent, and valid even before `start`."""
        self._abort.request()
        self._workers.withdraw(self._run)
        self._run()

    def _run(self) -> None:
        """Does the work, or waits for the thread that is doing it."""
        with self._running:
            if not self._has_outcome:
                self._record_outcome()
        self._finish()

    def _record_outcome(self) -> None:
        try:
            self._do_work()
        except KVFerryError as error:
            # Its traceback would keep the target and the peer's arenas mapped.
            self._record_failure(type(error)(*error.args))
        except Exception as error:  # noqa: BLE001 - wait() raises it
            self._record_failure(error)
        else:
            self._has_outcome = True
            self._stats.record_transfer(self.seconds, self.nbytes, self.descriptors)

    def _record_failure(self, error: Exception) -> None:
        self._error, self._has_outcome = error, True
        if not isinstance(error, TransferCancelledError):
            self._stats.record_failed_recv()

    def _do_work(self) -> None:
        work, self._work = self._work, None  # a finished transfer must not keep memory alive
        self._abort.check()
        if work:
            work(self, self._abort)
