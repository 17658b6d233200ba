"""Opening the tiers below memory that the settings ask for."""

import math
from contextlib import ExitStack

from kvferry.settings import Settings
from kvferry.store.all_tiers import AllTiers
from kvferry.store.bucket.catalog import UNLIMITED_BUDGET_BYTES
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.tier import BucketTier
from kvferry.store.disk.tier import DiskTier
from kvferry.store.lower.terms import Terms
from kvferry.store.memory_tier import MemoryTier
from kvferry.store.messages import namespace_id


def open_all_tiers(memory: MemoryTier, settings: Settings) -> AllTiers:
    terms = Terms(
        memory_bytes=memory.budget_bytes,
        patience_s=settings.timeout_s / 2,
        ttl_s=settings.ttl_s or math.inf,
        shares={
            namespace_id(name): nbytes / memory.budget_bytes
            for name, nbytes in settings.quotas.items()
        },
        clock=memory.clock,
    )
    disk = bucket = None
    with ExitStack() as undo:
        if settings.disk and settings.disk_size:
            disk = DiskTier(settings.disk, settings.disk_size, terms)
            undo.callback(disk.close)
        if settings.object_store:
            bucket = BucketTier(
                Bucket(settings.object_store, terms.patience_s),
                # The prefix is shared, so a default limit would delete what other stores keep.
                settings.object_store_size or UNLIMITED_BUDGET_BYTES,
                terms,
                [memory, disk] if disk else [memory],
            )
        undo.pop_all()
    return AllTiers(memory, disk, bucket)
