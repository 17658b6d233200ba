"""What bounds a front's clients, and how it tells of those that it turns away."""

import logging
import resource
import threading

from kvferry.settings import GIB
from kvferry.telemetry.notices import Notices

MAX_CONNECTIONS = 2048  # at each front
MAX_LENGTH = GIB  # a longer one is taken for garbage, and ends the connection

notices = Notices(logging.getLogger("kvferry.fronts"))


def max_connections() -> int:
    """Most descriptors are left for the disk and for kvferry's own clients."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, files // 4)


class Allowance:
    """An amount that threads take from and give back to."""

    def __init__(self, total: int) -> None:
        self.total = self._left = total
        self._changed = threading.Condition()

    def take(self, amount: int, patience_s: float = 0) -> bool:
        """Gives up when nothing has been given back for `patience_s`."""
        with self._changed:
            while amount > self._left:
                if amount > self.total or not patience_s or not self._changed.wait(patience_s):
                    return False
            self._left -= amount
        return True

    def give_back(self, amount: int) -> None:
        with self._changed:
            self._left += amount
            self._changed.notify_all()
