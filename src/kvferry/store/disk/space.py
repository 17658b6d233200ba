"""Eviction for the writer thread, within the budget and within what the file system has."""

import errno
import math
import time
from contextlib import suppress

from kvferry.settings import KIB, format_size
from kvferry.store.disk.catalog import Catalog
from kvferry.store.disk.folder import Folder
from kvferry.store.disk.io_runner import IoRunner
from kvferry.store.disk.maintenance import Maintenance

_RESERVED_BYTES = 256 * KIB  # left free for the file system's metadata


class SpaceManager:
    """Maintains `catalog.capacity_bytes`. Only the writer thread calls its methods.

    The capacity falls only when a write fails and the file system confirms that it is full. So a
    spurious ENOSPC evicts nothing.
    """

    def __init__(
        self,
        folder: Folder,
        catalog: Catalog,
        maintenance: Maintenance,
        io: IoRunner,
        timeout_s: float,
    ) -> None:
        self._folder = folder
        self._catalog = catalog
        self._maintenance = maintenance
        self._io = io
        self._timeout_s = timeout_s
        self._lock = catalog.lock
        self._quota_exceeded_until_s = -math.inf  # statvfs does not report a user's quota
        self._no_reclaim_until_s = -math.inf
        with suppress(OSError):
            catalog.capacity_bytes = max(catalog.used_bytes[None], self._measure_capacity())

    def make_space(self, namespace: int, nbytes: int) -> None:
        """Evict segments until `nbytes` more fit. Raises OSError if they cannot."""
        catalog = self._catalog
        with self._lock:
            has_space = catalog.has_space(namespace, nbytes)
        if not has_space and catalog.capacity_bytes < catalog.budget_bytes:
            with suppress(OSError):
                catalog.capacity_bytes = max(catalog.capacity_bytes, self._measure_capacity())
        if nbytes > catalog.limit_bytes(namespace):
            if catalog.capacity_bytes < catalog.budget_bytes:
                capacity = format_size(max(0, int(catalog.capacity_bytes)))
                raise OSError(errno.ENOSPC, f"the file system has space for only {capacity}")
            raise OSError(errno.EFBIG, "an entry is larger than --disk-size or its share of it")
        with self._lock:
            catalog.make_room(namespace, nbytes)
        self._maintenance.apply_deletions()
        with self._lock:
            if catalog.used_bytes[None] + nbytes > catalog.limit_bytes(None):
                reason = self._maintenance.chore_error
                raise OSError(errno.ENOSPC, f"old files cannot be removed ({reason})")

    def reclaim_space(self, error: OSError, namespace: int, nbytes: int) -> bool:
        """Evict segments if `error` came from a full file system, and return whether it did.

        `nbytes` is the size of the failed step, which the catalog already counts as used.
        """
        catalog = self._catalog
        now_s = time.monotonic()
        if now_s < self._no_reclaim_until_s:
            return False
        if error.errno == errno.EDQUOT:
            self._quota_exceeded_until_s = now_s + self._timeout_s
        elif error.errno != errno.ENOSPC:
            return False
        capacity_bytes = self._measure_capacity() - nbytes
        if capacity_bytes >= catalog.used_bytes[None]:
            return False
        # If another writer takes the freed space, further evictions would only empty the tier.
        self._no_reclaim_until_s = now_s + self._timeout_s
        with self._lock:
            catalog.capacity_bytes = capacity_bytes
            if nbytes > catalog.limit_bytes(namespace):
                return False
            catalog.make_room(namespace, 0)
        self._maintenance.remove_dropped_segments()
        return True

    def record_write(self) -> None:
        """Record that a step was written, which shows that the last eviction freed usable space."""
        self._no_reclaim_until_s = -math.inf

    def _measure_capacity(self) -> float:
        available_bytes = 0.0
        if time.monotonic() >= self._quota_exceeded_until_s:
            available_bytes = self._io.call(self._folder.get_available_bytes)
        return self._catalog.used_bytes[None] + available_bytes - _RESERVED_BYTES
