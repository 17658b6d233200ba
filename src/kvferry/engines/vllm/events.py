"""KV events for routers: which tier of the store has the blocks that this engine saved or loaded.

A store tells nobody of its evictions, so the blocks are looked up again in turn.
"""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, AllBlocksCleared, BlockRemoved

from kvferry.cache.sharing import SharedPrefixes
from kvferry.engines.vllm.modules import call_before
from kvferry.engines.vllm.tracking import Tracked
from kvferry.kv.shape import Shape
from kvferry.native.jit import Bytes
from kvferry.store.messages import IN_MEMORY, ON_DISK

MAX_ROWS = 1 << 18
SWEEP_ROWS, SWEEP_EVERY_S = 1 << 14, 1.0

_MEDIA = {IN_MEMORY: MEDIUM_CPU, ON_DISK: MEDIUM_STORAGE}
_BY_BLOCK = "block_hashes", "extra_keys", "lookahead_token_ids"

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Run:
    """Blocks that follow one another."""

    event: Any  # vLLM's own BlockStored for them, with the tokens in an array
    keys: list[bytes]  # of their rows
    told: Bytes  # the tier that routers know for each block, or 0


class KVEvents:
    """For the scheduler's thread. It covers `group`, which is of full attention."""

    def __init__(self, manager: Any, shared: SharedPrefixes, shape: Shape, group: int) -> None:
        self._manager, self._shared, self._shape, self._number = manager, shared, shape, group
        self._group = shape.groups[group]
        self._block_rows = self._group.block_tokens // self._group.row_tokens
        # Never "REMOTE": vllm-router treats it as invalid, and drops all of the engine's blocks.
        self._locality = "LOCAL" if shared.store.address.startswith("unix:") else None
        self._asker = ThreadPoolExecutor(1, "kvferry-events")
        self._reset: AllBlocksCleared | None = None
        self._forget()
        call_before(manager, "take_events", self._notice_reset)

    @classmethod
    def if_wanted(cls, manager: Any, shared: SharedPrefixes, shape: Shape) -> Self | None:
        if not manager.block_pool.enable_kv_cache_events:
            return None
        for number, group in enumerate(shape.groups):
            if group.kind == "full" and group.is_stored:
                return cls(manager, shared, shape, number)
        logger.warning("KV events omit the store, because no layer has full attention.")
        return None

    def _notice_reset(self) -> None:
        """It makes routers forget every medium, and vLLM need not tell a connector of it."""
        queue = reversed(self._manager.block_pool.kv_event_queue)
        reset = next((event for event in queue if isinstance(event, AllBlocksCleared)), self._reset)
        if reset is not self._reset:
            self._reset = reset
            self._forget()

    def _forget(self) -> None:
        self._runs: dict[_Run, None] = {}  # the oldest first
        self._keys: dict[bytes, _Run] = {}
        self._new: dict[_Run, None] = {}  # to be looked up at once
        self._turns: deque[_Run] = deque()
        self._asked: tuple[list[_Run], Future[Bytes | None]] | None = None
        self._sweep_at = 0.0

    def follow(self, tracked: Tracked, stop: int) -> None:
        """The store has had the request's tokens up to `stop`."""
        chain, rows = tracked.chain(), self._block_rows
        assert chain
        self._notice_reset()
        blocks = stop // self._group.block_tokens
        keys = chain.keys_at(self._group.row_ends(0, blocks * self._group.block_tokens))
        known = [*map(self._keys.get, keys[rows - 1 :: rows])]
        self._new |= dict.fromkeys(filter(None, known))  # they may have been lost, and be back
        if not any(unknown := [run is None for run in known]):
            return
        whole = self._stored_event(tracked.request, blocks)
        for first, last in _ranges(unknown):
            event = _cut(whole, first, last)
            event.token_ids = np.array(event.token_ids, np.int32)
            run = _Run(event, keys[first * rows : last * rows], np.zeros(last - first, np.uint8))
            self._runs[run] = self._new[run] = None
            self._keys |= dict.fromkeys(run.keys, run)

    def needs_steps(self) -> bool:
        return bool(self._new or self._asked)

    def take(self) -> list[Any]:
        events: list[Any] = []
        if self._asked and self._asked[1].done():
            (runs, answer), self._asked = self._asked, None
            self._sweep_at = min(self._sweep_at, time.monotonic() + SWEEP_EVERY_S)
            if (rows := answer.result()) is not None:
                events += self._hear(runs, rows.reshape(-1, self._block_rows).min(axis=1))
        while len(self._keys) > MAX_ROWS:
            self._new.pop(oldest := next(iter(self._runs)), None)
            events += self._hear([oldest], np.zeros_like(oldest.told))
        if not self._asked and (runs := self._due()):
            keys = [key for run in runs for key in run.keys]
            ask = self._shared.whereabouts
            try:
                self._asked = runs, self._asker.submit(ask, self._shape, self._number, keys)
            except RuntimeError:  # no thread could start, so a later sweep asks for these runs
                self._sweep_at = time.monotonic() + SWEEP_EVERY_S
        return events

    def close(self) -> None:
        self._asker.shutdown(wait=False, cancel_futures=True)

    def _stored_event(self, request: Any, blocks: int) -> Any:
        """vLLM makes it, so that its hashes and extra keys are those of the engine's own events."""
        pool = self._manager.block_pool
        theirs, pool.kv_event_queue = pool.kv_event_queue, []
        try:
            pool.emit_cached_block_events(request, blocks, self._group.block_tokens, self._number)
            (event,) = self._manager.take_events()
        finally:
            pool.kv_event_queue = theirs
        event.locality = self._locality
        return event

    def _due(self) -> list[_Run]:
        runs, self._new, rows = [*self._new], {}, 0
        if not self._runs or time.monotonic() < self._sweep_at:
            return runs
        self._sweep_at = math.inf  # until it is answered
        self._turns = self._turns or deque(self._runs)
        while self._turns and rows < SWEEP_ROWS:
            runs.append(self._turns.popleft())
            rows += len(runs[-1].keys)
        return runs

    def _hear(self, runs: list[_Run], whereabouts: Bytes) -> Iterator[Any]:
        tiers, start = whereabouts * ((whereabouts == ON_DISK) | (whereabouts == IN_MEMORY)), 0
        for run in runs:
            now, start = tiers[start : start + len(run.told)], start + len(run.told)
            if run not in self._runs:
                continue
            if now.tobytes() != run.told.tobytes():
                yield from self._changes(run, now)
                run.told = now.copy()
            if not any(now.tobytes()) and run not in self._new:
                del self._runs[run]
                for key in run.keys:
                    self._keys.pop(key, None)

    def _changes(self, run: _Run, now: Bytes) -> Iterator[Any]:
        """Arrivals come first, so that a block which changes tiers is never in none."""
        for tier, medium in _MEDIA.items():
            for first, last in _ranges(((now == tier) & (run.told != tier)).tolist()):
                event = _cut(run.event, first, last)
                event.token_ids, event.medium = event.token_ids.tolist(), medium
                yield event
        for tier, medium in _MEDIA.items():
            gone = [*itertools.compress(run.event.block_hashes, (run.told == tier) & (now != tier))]
            if gone:
                yield BlockRemoved(gone, medium, self._number, self._locality)


def _ranges(flags: list[bool]) -> Iterator[tuple[int, int]]:
    """Where the flags are set."""
    start = 0
    for is_set, equals in itertools.groupby(flags):
        first, start = start, start + len([*equals])
        if is_set:
            yield first, start


def _cut(event: Any, first: int, last: int) -> Any:
    lists = {name: getattr(event, name, None) for name in _BY_BLOCK}
    return msgspec.structs.replace(
        event,
        parent_block_hash=event.block_hashes[first - 1] if first else event.parent_block_hash,
        token_ids=event.token_ids[first * event.block_size : last * event.block_size],
        **{name: each[first:last] for name, each in lists.items() if each},
    )
