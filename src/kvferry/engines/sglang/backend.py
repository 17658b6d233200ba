"""SGLang's HiCacheStorage interface, translated to pages in a store."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from msgspec.structs import replace
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

from kvferry.cache.checkpoints import UnidentifiedError
from kvferry.cache.named_pages import NamedPages, ends_of_blocks, ends_of_windows, leading
from kvferry.cluster.connect import open_store
from kvferry.cluster.validation import validate_engine_settings
from kvferry.engines.sglang.identity import identify, run_id, scope_of, weights_changed
from kvferry.engines.sglang.pools import Locator, describe
from kvferry.errors import BlockError
from kvferry.settings import load_settings
from kvferry.telemetry.notices import Notices
from kvferry.transfer.listener import private_address

_SGLANGS_OWN = {
    *("allocator", "backend_name", "class_name", "hicache_storage_pass_prefix_keys"),
    *("interface_v1", "module_path", "prefetch_threshold", "prefetch_timeout_base"),
    *("prefetch_timeout_per_ki_token", "tp_lcm_size"),
}
_KV = str(PoolName.KV)

logger = logging.getLogger(__name__)


class KVFerryStorage(HiCacheStorage):
    """Past start-up, no method raises a cache error: a fault is a miss, or a page not stored."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _: object = None) -> None:
        self._config = storage_config
        extra = storage_config.extra_config or {}
        settings = load_settings({name: extra[name] for name in extra.keys() - _SGLANGS_OWN})
        validate_engine_settings(settings, "the SGLang backend")
        # SGLang reads this after it has made the backend. Its other path copies each page twice.
        self._is_zero_copy = bool(extra.setdefault("interface_v1", 1))
        self._notices = Notices(logger)
        self._identity, self._pages = b"", None
        try:
            self._identity = identify(storage_config.model_name)
        except UnidentifiedError as error:
            logger.warning("Nothing is cached in kvferry, because %s.", error)
        else:
            # A namespace of its own, since SGLang's `clear` empties it.
            settings = replace(settings, namespace=settings.namespace or "sglang")
            store = open_store(settings, private_address(blake3(run_id().encode()).digest(8)))
            self._pages = NamedPages(store)
            logger.info("Pages are kept in the kvferry store at %s", store.address)
        self.registered_pools: dict[str, Any] = {}
        self._scopes: dict[str, str] = {}
        self._locators: dict[str, Locator] = {}
        self.register_mem_pool_host(None)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.mem_pool_host = mem_pool_host
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        # SGLang's two paths put the parts of a page in different orders.
        facts = describe(name, host_pool, self._config), self._is_zero_copy
        self._scopes[name] = scope_of(self._identity, facts)
        self.registered_pools[name] = host_pool
        if host_pool is not None:
            self._locators[name] = Locator(name, host_pool)

    def clear(self) -> bool:
        return self._pages is not None and self._pages.clear()

    def close(self) -> None:
        pages, self._pages = self._pages, None
        if pages:
            pages.store.close()

    # Lookups.

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return leading(self._present(_KV, keys))

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        keys = keys[: self.batch_exists(keys)]
        hits, restorable = {_KV: len(keys)}, np.ones(len(keys), np.bool_)
        for transfer in pool_transfers or ():
            policy = transfer.hit_policy
            # Only loading a window or a state counts as its use, so those passed over age.
            is_trailing = policy == PoolHitPolicy.TRAILING_PAGES
            present = self._present(transfer.name, keys, refresh=not is_trailing)
            if is_trailing:
                ends = ends_of_windows(present, len(transfer.keys or ()) or 1)
            else:
                is_grouped = policy == PoolHitPolicy.BLOCK_GROUPS
                ends = ends_of_blocks(present, max(transfer.block_pages, 1) if is_grouped else 1)
            hits[transfer.name] = int(np.flatnonzero(ends).max(initial=-1)) + 1
            restorable &= ends
        lengths = (np.flatnonzero(restorable) + 1).tolist()
        found = {name: pages for name, pages in hits.items() if pages}
        return PoolTransferResult(max(lengths, default=0), found, lengths)

    def _present(self, name: str, keys: Sequence[str], *, refresh: bool = True) -> list[bool]:
        if (pages := self._usable(keys)) and name in self._scopes:
            return pages.present(self._scopes[name], keys, refresh=refresh)
        return [False] * len(keys)

    # Pages in SGLang's host pools.

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move(_load, _KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move(_save, _KV, keys, host_indices)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_each(_load, transfers)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_each(_save, transfers)

    def _move_each(self, move: Callable[..., list[bool]], transfers: Any) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:  # a pool may come more than once
            flags = self._move(move, each.name, each.keys or [], each.host_indices)
            results.setdefault(each.name, []).extend(flags)
        return results

    def _move(
        self, move: Callable[..., list[bool]], name: str, keys: list[str], indices: Any
    ) -> list[bool]:
        if pages := self._usable(keys):
            try:
                if (locator := self._locators.get(name)) is None:
                    raise BlockError(f"SGLang has registered no pool {name}.")
                flags = move(pages, self._scopes[name], keys, locator, indices)
                if self._usable(keys):
                    return flags
            except BlockError as error:
                self._notices.warn(f"Pages were not moved. {error}", logging.ERROR)
        return [False] * len(keys)

    # Pages as flat tensors, which SGLang uses when `interface_v1` is 0.

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [target_location if value is None else value])

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        if not (pages := self._usable(keys)):
            return [None] * len(keys)
        if target_locations is None:
            values = pages.read_bytes(self._scopes[_KV], keys)
            return [each if each is None else _as_tensor(each) for each in values]
        hits = pages.read(self._scopes[_KV], keys, target_locations)
        return [each if hit else None for each, hit in zip(target_locations, hits, strict=True)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        if not (pages := self._usable(keys)):
            return not keys
        rows = target_locations if values is None else values
        return all(pages.write(self._scopes[_KV], keys, rows))

    def _usable(self, keys: Sequence[str]) -> NamedPages | None:
        if weights_changed.is_set():
            self._notices.warn("Nothing is cached in kvferry, because the weights were updated.")
            return None
        return self._pages if keys else None


def _load(pages: NamedPages, scope: str, keys: list[str], where: Locator, slots: Any) -> list[bool]:
    if rows := where.rows(slots, len(keys)):
        return pages.read(scope, keys, rows)
    copies = [where.pool.get_dummy_flat_data_page() for _ in keys]
    hits = pages.read(scope, keys, copies)
    for slot, copy, hit in zip(slots[:: where.span].tolist(), copies, hits, strict=True):
        if hit:
            where.pool.set_from_flat_data_page(slot, copy)
    return hits


def _save(pages: NamedPages, scope: str, keys: list[str], where: Locator, slots: Any) -> list[bool]:
    if rows := where.rows(slots, len(keys)):
        return pages.write(scope, keys, rows)
    copies = list(map(where.pool.get_data_page, slots[:: where.span].tolist()))
    return pages.write(scope, keys, copies)


def _as_tensor(value: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(value, np.uint8).copy())
