"""Filling one cache for a whole batch, from hand-offs, the store and replay."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from kvferry.cache.accounts import Account
from kvferry.cache.findings import Finding
from kvferry.cache.handoff import HandOffs
from kvferry.cache.payoff import Payoff
from kvferry.cache.prefix import Prefix, Reuse
from kvferry.cache.sharing import SharedPrefixes
from kvferry.engines.transformers.batch import Row
from kvferry.engines.transformers.contents import Contents, Layers, cut, tensors_of
from kvferry.engines.transformers.offering import handed_tokens, room_for_hand_off
from kvferry.engines.transformers.replay import Replayer
from kvferry.engines.transformers.tensors import CacheShape, whole_pages
from kvferry.kv.keys import BLOCK_TOKENS, Chain
from kvferry.kv.resuming import Resume, Stored, resume


class Loaded(NamedTuple):
    past: DynamicCache
    branches: list[int]  # by row, the token at which a snapshot is worth storing, or 0
    is_approximate: bool = False


@dataclass
class _Source:
    """What there is for one row."""

    index: int
    row: Row
    chain: Chain
    tokens: int = 0  # it could resume here, were it alone
    stored: list[Stored] = field(default_factory=list)
    handed: Contents | None = None
    account: Account = field(default_factory=Account)
    reused: int = 0
    hit: int = 0  # with the tokens that were replayed


@dataclass
class BatchLoader:
    shared: SharedPrefixes
    hand_offs: HandOffs
    shape: CacheShape
    replayer: Replayer
    payoff: Payoff
    reuse: Reuse

    def load(
        self, rows: list[Row], chains: list[Chain], tickets: Sequence[str | None], width: int
    ) -> Loaded:
        """All rows of a cache have one length: that of the row with the least, below `width`."""
        sources = [_Source(at, *pair) for at, pair in enumerate(zip(rows, chains, strict=True))]
        loaded = self._load(sources, tickets, width)
        for source in sources:
            source.account.cacheable_tokens = source.chain.tokens
            self.reuse.records.append(
                source.account.record(
                    width - source.row.start, own=0, reused=source.reused, hit=source.hit
                )
            )
        return loaded

    def _load(self, sources: list[_Source], tickets: Sequence[str | None], width: int) -> Loaded:
        rows = [source.row for source in sources]
        full = self.shape.new_full(len(rows), width) if any(tickets) else None
        for source, ticket in zip(sources, tickets, strict=True):
            if not (ticket and full is not None and self._pull(source, ticket, full)):
                self._survey(source, width - 1 - source.row.start)
        planned = min(width - 1, *(source.row.start + source.tokens for source in sources))
        is_from_store = not any(source.handed for source in sources)
        tokens = sum(max(0, planned - row.start) for row in rows) if is_from_store else 0
        if not self.payoff.is_worth_loading(tokens):
            for source in sources:
                source.account.fail(source.tokens, "slow_link")
        elif self._is_usable(rows, planned, width):
            began = time.perf_counter()
            if full is None:  # blocks arrive whole, so a row may reach past the columns kept
                full = self.shape.new_full(len(rows), min(width, planned + BLOCK_TOKENS))
            columns = min(self._load_full(source, full, planned) for source in sources)
            if self._is_usable(rows, columns, width):
                loaded = self._finish(sources, full, columns)
                if not self.reuse.failure:
                    self.payoff.note_load(tokens, time.perf_counter() - began)
                return loaded
        return Loaded(self.shape.cache_of(), [0] * len(rows))

    def _is_usable(self, rows: list[Row], columns: int, width: int) -> bool:
        if self.shape.state:  # once it has a state, a layer may no longer mask any token
            return all(row.start < columns and row.stop == width for row in rows)
        return any(row.start < columns for row in rows)

    def _pull(self, source: _Source, ticket: str, full: Layers) -> bool:
        shape, chain, start = self.shape, source.chain, source.row.start
        tokens = handed_tokens(chain.tokens)
        full = cut(full, source.index, start, start + tokens)
        contents = room_for_hand_off(shape, full, tokens)
        if not chain.tokens:
            return False
        key, account, began = chain.key(chain.tokens), source.account, time.perf_counter()
        has_arrived = self.hand_offs.load(ticket, whole_pages(contents), key, self.reuse)
        account.load_s += time.perf_counter() - began
        if not has_arrived:
            account.fail_hand_off(tokens, self.reuse.failure or "error")
            return False
        account.finding = Finding.handed_off(min(tokens, chain.tokens - 1))
        source.tokens, source.handed = tokens, contents
        return True

    def _survey(self, source: _Source, limit: int) -> None:
        stop = min(limit, source.chain.tokens)
        if stop > 0:
            shape, account, began = self.shape, source.account, time.perf_counter()
            source.stored, found = self.shared.survey(
                shape.engine, source.chain, stop, shape.replay
            )
            account.finding, account.lookup_s = found, time.perf_counter() - began
            source.tokens = found.tokens

    def _read(self, source: _Source, prefix: Prefix) -> int:
        began = time.perf_counter()
        stop = self.shared.load(prefix, self.reuse)
        source.account.load_s += time.perf_counter() - began
        return stop

    def _load_full(self, source: _Source, full: Layers, columns: int) -> int:
        """Returns the columns, up to those wanted, that the row now has."""
        start = source.row.start
        # The mask gives padding a weight of zero, but zero times a stray NaN is still NaN.
        for tensor in tensors_of(cut(full, source.index, 0, start)) if start else ():
            tensor.zero_()
        if source.handed or columns <= start or not full:
            return columns
        stop, layers = source.stored[0].entry_end(columns - start), cut(full, source.index, start)
        prefix = self.shape.tokens_in(self.shape.full, layers, source.chain, 0, stop)
        if (arrived := self._read(source, prefix)) < stop:
            source.account.fail(source.tokens, self.reuse.failure or "error", kept=arrived)
        return min(columns, start + arrived)

    def _start(self, source: _Source, columns: int) -> tuple[Resume, Contents]:
        """How the row gets to `columns`, with the windows and states from which it starts."""
        tokens, groups = max(0, columns - source.row.start), self.shape.engine.groups[1:]
        if source.handed and tokens == source.tokens:
            return Resume(tokens, tokens), source.handed
        if snapshots := source.stored[1:]:
            plan = resume(snapshots, 0, tokens, replay=self.shape.replay)
            if plan.way != "snapshot" or not plan.replay_start:
                return plan, Contents({}, {}, {})
            if contents := self._load_snapshot(source, plan.replay_start):
                return plan, contents
        lacking = [
            Stored(group, np.zeros(tokens // BLOCK_TOKENS + 1, np.int64)) for group in groups
        ]
        return resume(lacking, 0, tokens, replay=self.shape.replay), Contents({}, {}, {})

    def _load_snapshot(self, source: _Source, at: int) -> Contents | None:
        chain, windows, states = source.chain, {}, self.shape.new_states()
        for stored in source.stored[1:]:
            if (group := stored.group).kind == "state":
                prefix = self.shape.state_in(states, chain, at)
            else:
                first, stop = group.needed_from(at), stored.entry_end(at)
                layers = self.shape.new_windows(1, stop - first)
                prefix = self.shape.tokens_in(group, layers, chain, first, stop)
                windows = cut(layers, None, 0, at - first)
            if self._read(source, prefix) < prefix.stretch.stop:
                return None
        return Contents({}, windows, states)

    def _finish(self, sources: list[_Source], full: Layers, columns: int) -> Loaded:
        starts = [self._start(source, columns) for source in sources]
        ends, branches = [], []
        for source, (plan, contents) in zip(sources, starts, strict=True):
            start, tokens = source.row.start, max(0, columns - source.row.start)
            if plan.replay_start < tokens:
                contents = contents._replace(full=cut(full, source.index, start, columns))
                contents = self.replayer.replay(source.row.tokens[:tokens], plan, contents)
            ends.append((tokens, contents))
            branches.append(plan.branch if tokens == source.tokens else 0)
            source.reused, source.hit = plan.replay_start, tokens
            self.reuse.reused_tokens += plan.replay_start
            self.reuse.replayed_tokens += tokens - plan.replay_start
        states = {
            name: _stacked([contents.states[name] for _, contents in ends])
            for name in ends[0][1].states
        }
        past = self.shape.cache_of(
            Contents(full, self._join_windows(ends, columns), states), columns
        )
        return Loaded(past, branches, any(plan.way == "bounded" for plan, _ in starts))

    def _join_windows(self, ends: list[tuple[int, Contents]], columns: int) -> Layers:
        """As many of the last columns as every row has, or has only padding in."""
        if len(ends) == 1 or not self.shape.window:
            return ends[0][1].windows
        lengths = [
            next((keys.shape[2] for keys, _ in contents.windows.values()), 0)
            for _, contents in ends
        ]
        partial = [held for held, (tokens, _) in zip(lengths, ends, strict=True) if held < tokens]
        width = min([columns, max(*lengths, self.shape.window.reach - 1), *partial])
        joined = self.shape.new_windows(len(ends), width)
        for tensor in tensors_of(joined):
            tensor.zero_()
        for row, (held, (_, contents)) in enumerate(zip(lengths, ends, strict=True)):
            taken = min(held, width)
            targets = tensors_of(cut(joined, row, width - taken))
            rows = tensors_of(cut(contents.windows, None, held - taken))
            for target, tensor in zip(targets, rows, strict=False):
                target.copy_(tensor)
        return joined


def _stacked(rows: list[torch.Tensor]) -> torch.Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)
