"""Calls to a store that never raise its faults."""

import logging
import time
from collections.abc import Callable

from kvferry.cache.accounts import reason_for
from kvferry.errors import KVFerryError, PeerError, PeerTimeoutError, TransferCancelledError
from kvferry.store.client import Store
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.requests import Reason

logger = logging.getLogger(__name__)


class Guard:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._resume_at = 0.0
        self._is_down = False
        self._notices = Notices(logger)

    def ask[T](self, request: Callable[[], T]) -> T | Reason:
        """The answer, or why there is none."""
        if time.monotonic() < self._resume_at:
            return "timed_out"
        try:
            answer = request()
        except TransferCancelledError:
            return "unused"
        except KVFerryError as error:
            if isinstance(error, PeerTimeoutError):
                # Otherwise a frozen store would cost every request a whole timeout.
                self._resume_at = time.monotonic() + 2 * self._store.settings.timeout_s
            self._is_down |= isinstance(error, PeerError)
            self._notices.warn(f"Going on without the store. {error}")
            return reason_for(error, "store_unreachable")
        if self._is_down:
            self._is_down = False
            self._notices.reset()
            logger.info("The store at %s is back", self._store.address)
        return answer

    def ask_or[T](self, request: Callable[[], T], otherwise: T) -> T:
        return otherwise if isinstance(answer := self.ask(request), str) else answer
