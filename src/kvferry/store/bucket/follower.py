"""Learning what other stores have written, and whether the bucket can be reached."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from kvferry.errors import SettingsError
from kvferry.native.jit import Bytes
from kvferry.store.bucket.catalog import Catalog
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.failures import BucketError
from kvferry.store.bucket.layout import (
    CLOCK,
    MAX_PACK_BYTES,
    PACKS,
    REMOVALS,
    Deletion,
    Name,
    first_path,
    parse_name,
)
from kvferry.store.bucket.rounds import Rounds
from kvferry.store.clock import microseconds
from kvferry.store.lower.records import RECORD, are_sound
from kvferry.store.lower.terms import Terms
from kvferry.store.lower.tier import FLUSH_PATIENCE
from kvferry.telemetry.notices import Notices

POLL_S, SWEEP_S = 1.0, 60.0

_THREADS, _OBJECTS_AT_ONCE = 16, 64
_SWEEP_SHARE = 50  # listing everything takes no more than one part in this many of the time
_SKEW_S = 5.0

logger = logging.getLogger(__name__)


class Follower:
    """Polls list from a cursor. Sweeps list everything, and so find what came late or has gone."""

    def __init__(self, bucket: Bucket, catalog: Catalog, terms: Terms) -> None:
        self.fault = ""  # why the bucket counts as out of reach
        self.faulted_at = -math.inf  # when that began, by the monotonic clock
        self._bucket = bucket
        self._catalog = catalog
        self._terms = terms
        self._notices = Notices(logger)
        self._proof: Callable[[], object] | None = None
        self._listed_s = -math.inf  # when the latest whole listing began
        self.polls = Rounds("poll", terms, self._poll)
        self.sweeps = Rounds("sweep", terms, self._sweep)

    def start(self) -> None:
        """Returns once it knows all that the bucket holds."""
        try:
            self._bucket.check()
            try:
                self._set_clock()
            except BucketError as error:
                if error.is_denied:
                    raise
                logger.warning("The bucket takes no writes for now: %s", error)
            began_s = self._terms.clock.now_s()
            self._learn(None)
        except BucketError as error:
            raise SettingsError(
                f"Cannot use {self._bucket.address}: {error}. {error.remedy}"
            ) from None
        self._listed_s = began_s
        self.polls.start(POLL_S)
        self.sweeps.start(SWEEP_S)

    def fail(self, error: BucketError, proof: Callable[[], object] | None = None) -> None:
        """It lasts until a poll succeeds, and `proof` does in good time."""
        with self._terms.lock:
            if not self.fault:
                self.faulted_at = time.monotonic()
                address = self._bucket.address
                logger.warning("%s only misses for now: %s. %s", address, error, error.remedy)
            self.fault, self._proof = str(error), proof or self._proof
            self._terms.lock.notify_all()

    def _poll(self) -> float:
        terms = self._terms
        # A name has the time at which its upload began, by a clock that may be a little behind.
        since_s = self._listed_s - FLUSH_PATIENCE * terms.patience_s - _SKEW_S
        began_s, proof, began = terms.clock.now_s(), self._proof, time.monotonic()
        try:
            if proof:
                proof()
            is_slow = time.monotonic() - began > terms.patience_s
            self._learn(since_s)
        except BucketError as error:
            self.fail(error)
            return POLL_S
        with terms.lock:
            self._listed_s = began_s
            if self.fault and self._proof is proof and not is_slow:
                logger.info("%s answers again", self._bucket.address)
                self.fault, self._proof = "", None
        return POLL_S

    def _sweep(self) -> float:
        began, catalog = time.monotonic(), self._catalog
        with self._terms.lock:
            packs = list(catalog.packs.objects.values())
        with suppress(BucketError):  # polls tell of that
            listed = self._learn(None)
            with self._terms.lock:
                for pack in packs:
                    if pack.path not in listed:
                        catalog.set_aside(pack)
                catalog.fold_old_deletes()
            self._set_clock()
        return max(SWEEP_S, _SWEEP_SHARE * (time.monotonic() - began))

    def _set_clock(self) -> None:
        began = time.monotonic()
        self._bucket.write(CLOCK, b"")
        written_s = self._bucket.written_s(CLOCK)
        self._terms.clock.correct(written_s, written_s + 1 + time.monotonic() - began)

    def _list(self, folder: str, since_s: float | None) -> dict[str, int]:
        after = None if since_s is None else first_path(folder, microseconds(since_s))
        return self._bucket.sizes(folder, after)

    def _learn(self, since_s: float | None) -> dict[str, int]:
        """Removals are listed last and applied first, so that no pack shows without them."""
        packs = self._list(PACKS, since_s)
        self._learn_removals(since_s)
        for name, nbytes, data in self._read_new(packs, lambda name: name.keys * RECORD.itemsize):
            if data is not None:
                records = np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)
                is_sound = are_sound(records, name.seed, min(nbytes, MAX_PACK_BYTES))
                with self._terms.lock:
                    self._catalog.add_pack(name, nbytes, records[is_sound])
                    self._catalog.trim()
        with self._terms.lock:
            self._catalog.expire()
            self._catalog.trim()
        return packs

    def _learn_removals(self, since_s: float | None) -> None:
        """Apply the removals sent since `since_s`.

        A listed removal that is gone may have been replaced by another, so they are listed again.
        That ends once no further one is found to be missing.
        """
        missing_paths: set[str] = set()
        while True:
            latest_missing_paths = self._apply_removals(self._list(REMOVALS, since_s))
            if latest_missing_paths <= missing_paths:
                return
            missing_paths |= latest_missing_paths

    def _apply_removals(self, listed: dict[str, int]) -> set[str]:
        """Apply the new removals in `listed`, and return the paths of those that were not found."""
        missing_paths = set()
        for name, nbytes, data in self._read_new(listed, Deletion.most_bytes):
            if data is None:
                missing_paths.add(name.path)
                continue
            deletion = Deletion.decode(name, data) if name.keys else None
            if name.keys and not deletion:
                logger.warning("%s is damaged, so it counts as a clear", name.path)
            with self._terms.lock:
                self._catalog.add_removal(name, nbytes, deletion)
        return missing_paths

    def _read_new(
        self, listed: dict[str, int], most_bytes: Callable[[Name], int]
    ) -> Iterator[tuple[Name, int, Bytes | None]]:
        def read(name: Name) -> tuple[Name, int, Bytes | None]:
            nbytes = listed[path := name.path]
            wanted = min(nbytes, most_bytes(name)) if name.keys else 0
            try:
                return name, nbytes, self._bucket.read(path, 0, wanted)
            except BucketError as error:
                if not (error.status and name.folder == PACKS):
                    raise
                self._bucket.check()
                self._notices.warn(f"Passing over packs in {self._bucket.address}: {error}.")
                return name, nbytes, None

        known = self._catalog.known
        names = [*filter(None, (parse_name(path) for path in listed if path not in known))]
        with ThreadPoolExecutor(_THREADS, "kvferry-bucket-index") as threads:
            for start in range(0, len(names), _OBJECTS_AT_ONCE):
                yield from threads.map(read, names[start : start + _OBJECTS_AT_ONCE])
