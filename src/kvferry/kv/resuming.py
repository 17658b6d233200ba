"""What must exist for an engine to continue at a token. Saving, lookup and loading all ask here."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvferry.kv.keys import BLOCK_TOKENS

# Fewer tokens are cheaper to compute with the rest of the prompt than in a pass of their own.
MIN_REPLAY_TOKENS = 16


class Group(msgspec.Struct, frozen=True):
    """Layers that share one table of blocks, and how much of the past they read.

    `full` reads every token, `window` the last `reach` including the new one, `chunk` those since
    the last multiple of `reach`, and `state` only a summary, kept in the last token's block.
    """

    kind: Literal["full", "window", "chunk", "state"] = "full"
    reach: int = 0
    block_tokens: int = BLOCK_TOKENS
    row_tokens: int = BLOCK_TOKENS  # those in one entry of the store
    is_stored: bool = True  # False if the engine rebuilds the group after a hit

    def reads_from(self, token: Any) -> Any:
        """The earliest token that the one at `token`, a number or an array, reads."""
        if self.kind == "window":
            return (token - self.reach + 1) * (token >= self.reach)
        if self.kind == "chunk":
            return token - token % self.reach
        return (token - 1) * (token > 0) if self.kind == "state" else 0 * token

    def needed_from(self, stop: Any) -> Any:
        """The first token to restore in order to continue at `stop`.

        It starts a block, since an engine takes any block that it holds for whole.
        """
        first = self.reads_from(stop)
        return first - first % self.block_tokens

    def row_ends(self, start: int, stop: int) -> range:
        """Where each whole row between two row edges ends."""
        return range(start + self.row_tokens, stop + 1, self.row_tokens)


class Stored(NamedTuple):
    """What the store has of one group, from the token at which the engine stands."""

    group: Group
    lengths: NDArray[np.int64]  # the leading tokens that it has of each row

    def entry_end(self, stop: int) -> int:
        """Where the entry that holds the token before `stop` ends, for an engine that has none."""
        row = (stop - 1) // self.group.row_tokens
        return row * self.group.row_tokens + int(self.lengths[row])

    def allows(self, start: int, stops: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether the group can continue at each of `stops`, which all lie after `start`."""
        size = self.group.row_tokens
        last_rows, before_last = np.divmod(stops - start - 1, size)
        last_lengths = self.lengths[last_rows]
        if self.group.kind == "state":  # it cannot be wound back
            return np.equal(last_lengths, before_last + 1)  # type: ignore[no-any-return]
        firsts = np.maximum(self.group.needed_from(stops), start)
        gaps_before = np.concatenate([[0], np.cumsum(self.lengths < size)])
        has_no_gap = gaps_before[last_rows] == gaps_before[(firsts - start) // size]
        return (firsts == stops) | has_no_gap & (last_lengths > before_last)  # type: ignore[no-any-return]


class Replay(NamedTuple):
    """Says that an engine can compute tokens again without writing to its full groups."""

    layers: Sequence[Group]  # the group of each layer, from the input to the output
    bounded: bool = False  # it accepts the approximation of replaying one window

    def layer_starts(self, stop: int) -> list[int]:
        """The first token that must enter each layer, for all to be exact at `stop`.

        Only windows and states widen this, so it is `stop` for the layers after the last of them.
        """
        starts, first = [], stop
        for group in reversed(self.layers):
            if group.kind == "state":
                first = 0
            elif group.kind != "full":
                first = min(group.reads_from(first), group.needed_from(stop))
            starts.append(first)
        return starts[::-1]

    def bounded_start(self, stop: int) -> int:
        if not self.bounded or any(group.kind == "state" for group in self.layers):
            return 0
        return max(0, stop - max(group.reach for group in self.layers))


class Resume(NamedTuple):
    """Load the full groups up to `tokens`, and replay from `replay_start` to there.

    With the way `snapshot`, the other groups are loaded as they were at `replay_start`. With
    `exact` and `bounded`, they start empty.
    """

    tokens: int
    replay_start: int
    way: Literal["snapshot", "exact", "bounded"] = "snapshot"
    branch: int = 0  # if not 0, the full groups reach here and a snapshot is worth storing


def hit_step(groups: Iterable[Group]) -> int:
    """Every hit on whole rows is a multiple of this many tokens."""
    return math.lcm(*[group.row_tokens for group in groups if group.is_stored])


def resume(
    stored: Sequence[Stored], start: int, stop: int, step: int = 1, replay: Replay | None = None
) -> Resume:
    """The way to continue by `stop` that computes the fewest tokens.

    The engine stands at `start`, which begins a row, and can move on in multiples of `step`.
    """
    full = [each for each in stored if each.group.kind == "full"]
    others = [each for each in stored if each.group.kind != "full"]
    shared_stops = _allowed(full, start, np.arange(start + step, stop + 1, step))
    shared = int(shared_stops.max(initial=start))
    snapshot = int(_allowed(others, start, shared_stops).max(initial=start))
    if replay is None or shared - snapshot < MIN_REPLAY_TOKENS:
        is_branch = replay is None and bool(full) and shared > snapshot
        return Resume(snapshot, snapshot, branch=shared if is_branch else 0)
    ways = (
        Resume(shared, snapshot, "snapshot", shared),
        Resume(shared, replay.layer_starts(shared)[0], "exact", shared),
        Resume(shared, replay.bounded_start(shared), "bounded"),
    )
    return max(ways, key=lambda way: way.replay_start)  # of equals, the first


def _allowed(stored: Sequence[Stored], start: int, stops: NDArray[np.int64]) -> NDArray[np.int64]:
    for each in stored:
        stops = stops[each.allows(start, stops)]
    return stops
