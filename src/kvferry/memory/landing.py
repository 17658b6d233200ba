"""Memory for loads to land in, faulted in ahead of the first request."""

import weakref

import numpy as np

from kvferry.memory.headroom import headroom
from kvferry.native.interrupts import Mutex
from kvferry.native.jit import Bytes
from kvferry.settings import MIB

MAX_LANDING_BYTES = 256 * MIB


class Landing:
    """One reusable buffer. Faulting in new pages takes from 2 to 20 times as long as the copy."""

    def __init__(self, wanted_bytes: int) -> None:
        self._buffer = np.ones(
            min(wanted_bytes, MAX_LANDING_BYTES, headroom().nbytes // 16), np.uint8
        )
        self._loan: weakref.ref[Bytes] | None = None
        self._lock = Mutex()

    def take(self, nbytes: int) -> Bytes:
        """Uninitialized bytes: the buffer if it fits and no view of it is alive, else new ones."""
        with self._lock:
            is_lent = self._loan is not None and self._loan() is not None
            if nbytes > len(self._buffer) or is_lent:
                return np.empty(nbytes, np.uint8)
            # Going through a memoryview makes this array, not the buffer, the base of its slices.
            loan = np.frombuffer(self._buffer.data, np.uint8, nbytes)
            self._loan = weakref.ref(loan)
            return loan
