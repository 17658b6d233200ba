"""The check, made with every fault over, that work resumes unaided and flushed entries stay."""

import time
from collections import Counter

import kvferry
from benchmarks.drill.client import find_missing_keys, is_explained_by_fault
from benchmarks.drill.plan import (
    AUDIT,
    CLUSTER_BUCKET_BYTES,
    DURABLE_NAMESPACE,
    DURABLE_ROUTES,
    DURABLE_STORES,
)
from kvferry.errors import KVFerryError

_RETRY_DELAY_S = 0.25
_CLIENT_TIMEOUT_S = 10
# The bucket evicts its oldest packs. Until this much has been uploaded, none is of this period.
_EVICTION_FREE_BYTES = 0.9 * CLUSTER_BUCKET_BYTES


class Auditor:
    """Nothing damages or fills the durable stores. The cluster's bucket outlasts its disks."""

    def __init__(self, stage):
        self.verified_counts = Counter()  # of flushed entries, by route
        self._stage = stage
        self._uploaded_bytes_at_last_audit = 0

    def run_audit(self):
        stage = self._stage
        stage.begin(AUDIT, 1, stage.plan.options.round_s)
        stage.await_rest()
        stage.begin("idle", 0, stage.plan.options.round_s)
        for role in DURABLE_STORES:  # so that memory cannot hide a loss
            stage.processes[role].kill()
        stage.start()
        for route in DURABLE_ROUTES:
            self._audit_route(route, stage.flushed_keys.pop(route, []))
        self._uploaded_bytes_at_last_audit = stage.bucket.uploaded_bytes

    def _audit_route(self, route, keys):
        stage = self._stage
        with kvferry.connect(
            stage.plan.address(route),
            token=stage.token,
            namespace=DURABLE_NAMESPACE,
            first_tier="off",
            timeout_s=_CLIENT_TIMEOUT_S,
        ) as store:
            uploaded_bytes = stage.bucket.uploaded_bytes - self._uploaded_bytes_at_last_audit
            if route != "cluster" or uploaded_bytes < _EVICTION_FREE_BYTES:
                timeout_s = stage.plan.options.recovery_timeout_s
                lost_keys = find_lost_keys(store, keys, timeout_s, self._sleep)
                self.verified_counts[route] += len(keys) - len(lost_keys)
                if lost_keys:
                    stage.fail(
                        "loss",
                        f"{route} lacks {len(lost_keys)} of {len(keys)} flushed entries, "
                        f"such as {lost_keys[0]!r}",
                    )
            stage.call_with_retries(store.clear)

    def _sleep(self, seconds):
        self._stage.watch_until(time.monotonic() + seconds)


def find_lost_keys(store, keys, timeout_s, sleep):
    """Return the `keys` that no get within `timeout_s` finds. A slow tier may miss for a time."""
    deadline = time.monotonic() + timeout_s
    while keys:
        try:
            keys = find_missing_keys(store, keys)
        except KVFerryError as error:
            if not is_explained_by_fault(error):
                raise
        if not keys or time.monotonic() > deadline:
            break
        sleep(_RETRY_DELAY_S)
    return keys
