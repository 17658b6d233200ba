"""Which snapshots a batch keeps while it is computed, and storing them with its full layers."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kvferry.cache.prefix import Prefix
from kvferry.cache.sharing import SharedPrefixes
from kvferry.engines.transformers.batch import Row
from kvferry.engines.transformers.contents import States, contents_of, cut, length_of, row_of
from kvferry.engines.transformers.loading import Loaded
from kvferry.engines.transformers.tensors import CacheShape
from kvferry.engines.transformers.windows import WindowLayer, excerpts_of
from kvferry.kv.keys import BLOCK_TOKENS, Chain
from kvferry.kv.resuming import Group
from kvferry.kv.snapshots import Span, resume_spans, snapshot_ranges
from kvferry.native.jit import Ints


class Keepsakes:
    """What `save` needs to know of a cache's past. It travels with the cache."""

    def __init__(self, loaded: Loaded | None = None) -> None:
        self.loaded_columns = length_of(loaded.past) if loaded else 0
        self.branches = loaded.branches if loaded else []
        # A window that bounded replay rebuilt is fit to continue from only where the replay ended.
        self.first_column = self.loaded_columns if loaded and loaded.is_approximate else 0
        # Each with the tokens that led to it, since the caller may reorder or reset the cache.
        self.states: list[tuple[Ints, States]] = []

    def spans(self, shape: CacheShape, group: Group, index: int, row: Row) -> list[Span]:
        after = max(0, self.loaded_columns - row.start - 1)
        branch = self.branches[index] if index < len(self.branches) else 0
        options: dict[str, Any] = {"branch": branch, "is_end": True, "replay": shape.replay}
        return resume_spans(group, BLOCK_TOKENS, after, len(row.tokens), **options)

    def prepare(self, shape: CacheShape, past: Any, rows: list[Row]) -> None:
        """Comes before the model computes the rest of the prompts."""
        if shape.state and any(self.branches):
            self.keep_states(past, rows)
        if not (window := shape.window):
            return
        ranges = sorted(
            (row.start + first, row.start + stop)
            for index, row in enumerate(rows)
            for first, stop in snapshot_ranges(window, self.spans(shape, window, index, row))
        )
        for layer in past.layers:
            if isinstance(layer, WindowLayer):
                layer.keep(ranges)

    def keep_states(self, past: Any, rows: list[Row]) -> None:
        states = {name: state.clone() for name, state in contents_of(past).states.items()}
        for index, row in enumerate(rows):
            self.states.append((row.tokens[: length_of(past) - row.start], row_of(states, index)))

    def state_columns(self, shape: CacheShape, rows: list[Row], width: int) -> list[int]:
        """Where to pause these prompts, as a state exists only at the end of a pass."""
        if not shape.state or any(row.stop < width for row in rows):
            return []
        columns = {width - 1}
        if len(rows) == 1:  # a snapshot at a block's edge is found from any later token too
            start, spans = rows[0].start, self.spans(shape, shape.state, 0, rows[0])
            points = [width - 1 - start, *(at for at, _ in spans)]
            columns = {start + at - at % BLOCK_TOKENS for at in points if at < width - start}
        earliest = max(self.loaded_columns, *(row.start for row in rows))
        return sorted(at for at in columns if at > earliest)


class BatchSaver:
    """`copies` rows of the cache descend from each row that was loaded."""

    def __init__(
        self, shared: SharedPrefixes, shape: CacheShape, past: Any, kept: Keepsakes, copies: int
    ) -> None:
        self._shared, self._shape, self._kept, self._copies = shared, shape, kept, copies
        self._past, self._contents, self._columns = past, contents_of(past), length_of(past)

    def save(self, index: int, row: Row, chain: Chain, start: int = 0) -> int:
        """Counts the row's tokens whose full layers are now stored, as those before `start` are."""
        row = Row(row.start, row.tokens[: max(0, self._columns - row.start)])
        if not len(row.tokens):
            return 0
        layers = cut(self._contents.full, index, row.start + start)
        full = self._shape.tokens_in(self._shape.full, layers, chain, start, len(row.tokens))
        prefixes = [full, *self._windows(index, row, chain), *self._states(index, row, chain)]
        return self._shared.save(prefixes, after=chain.key(start) if start else None)

    def save_turns(
        self, prompts: list[Row], chains: list[Chain], replies: Iterable[tuple[int, Row]]
    ) -> None:
        """A reply serves the next turn, and its prompt's own end serves the same prompt again."""
        stored = [0] * len(prompts)
        for index, row in replies:
            at = index // self._copies
            chain = chains[at] if self._copies == 1 else copy.deepcopy(chains[at])
            chain.append(row.tokens[chain.length :])
            stored[at] = max(stored[at], self.save(index, row, chain))
        for at, (row, chain) in enumerate(zip(prompts, chains, strict=True)):
            whole = len(row.tokens) - len(row.tokens) % BLOCK_TOKENS
            self.save(at * self._copies, row, chain, whole if stored[at] >= whole else 0)

    def _windows(self, index: int, row: Row, chain: Chain) -> Iterator[Prefix]:
        if not (group := self._shape.window):
            return
        spans = self._kept.spans(self._shape, group, index // self._copies, row)
        numbers = list(self._contents.windows)
        for runs in zip(*(excerpts_of(self._past.layers[at]) for at in numbers), strict=True):
            column, (keys, _) = runs[0]
            held_from = max(0, max(column, self._kept.first_column) - row.start)
            held_to = column + keys.shape[2] - row.start
            layers = {at: pair for at, (_, pair) in zip(numbers, runs, strict=True)}
            for wanted_from, wanted_to in snapshot_ranges(group, spans):
                first = max(wanted_from, held_from + -held_from % BLOCK_TOKENS)
                stop = wanted_to if wanted_to <= held_to else held_to - held_to % BLOCK_TOKENS
                if first < stop and first <= group.needed_from(stop):
                    views = cut(layers, index, row.start + first - column)
                    yield self._shape.tokens_in(group, views, chain, first, stop)

    def _states(self, index: int, row: Row, chain: Chain) -> Iterator[Prefix]:
        found = list(self._kept.states)
        if row.stop == self._columns and self._shape.is_state(self._contents.states):
            found.append((row.tokens, row_of(self._contents.states, index)))
        for tokens, states in found:
            if np.array_equal(tokens, row.tokens[: len(tokens)]):
                yield self._shape.state_in(states, chain, len(tokens))
