"""Writing this store's removals to the bucket, and deleting the objects that are of no more use.

A removal is deleted only after the untold ones are written, as one may have taken its place. A pack
goes in any case, which makes room in a bucket that is too full for those.
"""

import logging
from collections.abc import Callable

from kvferry.store.bucket.catalog import Catalog, by_namespace
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.failures import BucketError
from kvferry.store.bucket.layout import REMOVALS, Deletion, Name
from kvferry.store.bucket.rounds import Rounds
from kvferry.store.clock import microseconds
from kvferry.store.lower.terms import Terms
from kvferry.telemetry.notices import Notices

PAUSE_S = 1.0

_DELETES_AT_ONCE = 1000  # one request

logger = logging.getLogger(__name__)

Namer = Callable[[str, int, int, int], Name]  # from a name's folder and its last three numbers


class Janitor:
    def __init__(self, bucket: Bucket, catalog: Catalog, terms: Terms, new_name: Namer) -> None:
        self.failure = ""  # why the latest round could not write its removals
        self._bucket, self._catalog, self._lock = bucket, catalog, terms.lock
        self._new_name, self._notices = new_name, Notices(logger)
        self._collectable: list[str] = []
        self.rounds = Rounds("tidy", terms, self._tidy)
        self.collections = Rounds("collect", terms, self._collect)

    def start(self) -> None:
        self.rounds.start(PAUSE_S)
        self.collections.start(PAUSE_S)

    @property
    def has_untold(self) -> bool:
        catalog = self._catalog
        return bool(catalog.untold) or not all(each.path for each in catalog.clears.values())

    def _tidy(self) -> float:
        catalog, failure = self._catalog, ""
        with self._lock:
            deletions, doomed = list(catalog.untold), len(catalog.doomed)
            clears = [(scope, each) for scope, each in catalog.clears.items() if not each.path]
        try:
            for scope, clearing in clears:
                self._write(scope, clearing.until_s, None)
            for whole in by_namespace(deletions):
                for part in whole.split():
                    self._write(part.keys.namespace, float(part.until_s.max()), part)
        except BucketError as error:
            failure = str(error)
        with self._lock:
            self.failure = failure
            if not failure:
                catalog.told(deletions)
            ripe, later = catalog.doomed[:doomed], catalog.doomed[doomed:]
            kept = [path for path in ripe if failure and path.startswith(REMOVALS)]
            self._collectable += set(ripe).difference(kept)
            catalog.doomed = kept + later
            if self._collectable:
                self.collections.ask()
        return PAUSE_S

    def _write(self, namespace: int, until_s: float, deletion: Deletion | None) -> None:
        keys = len(deletion.until_s) if deletion else 0
        name = self._new_name(REMOVALS, namespace, keys, microseconds(until_s))
        self._bucket.write(name.path, data := deletion.encode(name) if deletion else b"")
        with self._lock:
            self._catalog.add_removal(name, len(data), deletion)

    def _collect(self) -> float:
        while paths := self._collectable[:_DELETES_AT_ONCE]:
            try:
                self._bucket.remove(paths)
            except BucketError as error:
                self._notices.warn(f"Dead objects stay in the bucket: {error}. {error.remedy}")
                break
            with self._lock:
                del self._collectable[: len(paths)]
                self._catalog.known.difference_update(paths)
        return PAUSE_S
