"""SGLang's host pools: how their pages are arranged, and where they lie."""

import itertools
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span

from kvferry.cache.page_grid import Grid, are_pages
from kvferry.errors import BlockError, UnsupportedModelError
from kvferry.kv.spans import join
from kvferry.memory.rows import Rows
from kvferry.native.jit import Ints

_GEOMETRY = (
    *("layout", "storage_format_tag", "page_size", "dtype", "size_per_token", "item_bytes"),
    *("layer_num", "start_layer", "end_layer", "head_num", "head_dim", "v_head_dim"),
    *("kv_cache_dim", "conv_dtype", "conv_state_shapes", "temporal_dtype", "temporal_state_shape"),
)
_WITH_OWN_SLOTS = PoolName.KV, PoolName.SWA, PoolName.MAMBA


def describe(name: str, pool: Any, config: Any) -> dict[str, object]:
    """All that decides which bytes a page of this pool holds, and in what order."""
    if config.dcp_size > 1 or config.unified_suffixes or hasattr(pool, "owned_storage_pages"):
        raise UnsupportedModelError(
            "kvferry stores whole pages of one rank. Start SGLang without decode context "
            "parallelism, --enable-kv-cache-sharding and the unified key scheme."
        )
    infos = getattr(pool, "_buffer_infos", ())
    return {field: getattr(pool, field, None) for field in _GEOMETRY} | {
        "pool": [name, type(pool).__name__],
        "on device": [getattr(getattr(info, "buffers", None), "layout", None) for info in infos],
        "tp": None if _is_replicated(name, pool, config) else [config.tp_rank, config.tp_size],
        "pp": [config.pp_rank, config.pp_size],
        "cp": [config.attn_cp_rank, config.attn_cp_size],
    }


def _is_replicated(name: str, pool: Any, config: Any) -> bool:
    """Whether SGLang lets one rank write this pool for all, as its `should_backup` decides."""
    if name in (PoolName.DRAFT, PoolName.DRAFT_SWA):
        from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

        if isinstance(pool, MHATokenToKVPoolHost):
            return False
    return bool(config.is_rank_replicated) and name != PoolName.MAMBA


class Locator:
    """Finds pages in one pool. The pool's own way is a Python loop that can outlast the copy."""

    def __init__(self, name: str, pool: Any) -> None:
        self.pool, self.span, self._name = pool, l3_page_span(pool), name
        # Other pools are indexed by slots that are not theirs.
        self._is_fixed = name in _WITH_OWN_SLOTS
        self._grid: Grid | None = None
        self._buffer: object = self  # the one that the grid was measured on

    def rows(self, indices: Any, pages: int) -> Rows | None:
        """A row for each page. None for a pool that hands out only copies of its pages."""
        if indices is None or len(indices) != pages * self.span:
            raise BlockError(f"The pool {self._name} needs {self.span} slots for each key.")
        if self._is_fixed:
            slots = np.ascontiguousarray(indices.numpy(), np.int64)
            if not are_pages(slots, self.span, self.pool.size):
                raise BlockError(f"A slot is outside the pool {self._name}, or starts no page.")
            if self._buffer is not (buffer := getattr(self.pool, "kv_buffer", None)):
                self._grid, self._buffer = self._measure(), buffer
            if self._grid:
                return self._grid.rows(slots, self.span, self._buffer)
        if (parts := self._parts(indices, pages)) is None:
            return None
        addresses, lengths = parts
        return Rows(join(addresses.ravel(), lengths.ravel()), lengths.sum(axis=1), True, self.pool)

    def _measure(self) -> Grid | None:
        """Asks about two neighbours, and about the last page to confirm that steps are even."""
        last = self.pool.size // self.span - 1
        slots = np.add.outer(np.array([0, 1, last]) * self.span, np.arange(self.span)).ravel()
        if (parts := self._parts(torch.from_numpy(slots), 3)) is None:
            return None
        (first, second, final), lengths = parts
        is_even = (first + last * (second - first) == final).all()
        return Grid(first, second - first, lengths[0]) if is_even else None

    def _parts(self, indices: Any, pages: int) -> tuple[Ints, Ints] | None:
        """The addresses and lengths of each page's parts, as the pool lists them."""
        try:
            addresses, sizes = self.pool.get_page_buffer_meta(indices) or ((), ())
        except (NotImplementedError, ValueError):
            return None
        if not addresses:
            return None
        if isinstance(addresses[0], list):  # values, each with its scales
            addresses, sizes = (list(itertools.chain(*each)) for each in (addresses, sizes))
        table = np.array([addresses, sizes], np.int64).reshape(2, pages, -1)
        return table[0], table[1]
