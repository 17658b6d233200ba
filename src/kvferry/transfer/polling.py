"""Staying awake for a message that is about to come, since waking costs more than answering."""

import select
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable

_POLL_S = 150e-6
_MOST_SKIPS = 64

_polling = threading.Lock()  # one thread at a time, however many clients there are


class Spin:
    """It spins ever more rarely while that is in vain, as it then takes a CPU that others need."""

    def __init__(self) -> None:
        self._skips = self._next_skips = 0

    def until(self, has_arrived: Callable[[], object], seconds: float) -> bool:
        """Whether it saw that happen."""
        if self._skips:
            self._skips -= 1
            return False
        stop = time.perf_counter() + seconds
        while not has_arrived():
            if time.perf_counter() > stop:
                self._skips = self._next_skips
                self._next_skips = min(4 * self._next_skips + 1, _MOST_SKIPS)
                return False
        self._next_skips = 0
        return True


class Polling:
    """For a server's connection. It learns after which kinds of request the next one comes soon."""

    def __init__(self, sock: socket.socket) -> None:
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._spins: defaultdict[object, Spin] = defaultdict(Spin)

    def after(self, kind: object) -> bool:
        """Whether something has arrived. Other threads may run meanwhile."""
        if not _polling.acquire(blocking=False):
            return False
        try:
            return self._spins[kind].until(lambda: self._poller.poll(0), _POLL_S)
        finally:
            _polling.release()

    def sleep(self) -> None:
        """Until something arrives, however long that takes."""
        self._poller.poll()
